"""Losses over logits that never exist whole, since they are worked through in chunks.

`logits` is the public value, and `layers` checks one. `plan` plans a call. `chunks` cuts it by rows, and
`blocks` by classes. `epilogue` runs a loss within a chunk's product. `gradients` takes a chunk's gradient
back through the layer into the `totals`, which may be left `unscaled`. `forward` and `backward` are the
loops, `operators` hides those from torch.compile, and `function` joins them for autograd. `small` is the
way around all that for a call whose products are quicker than its plan.
"""
