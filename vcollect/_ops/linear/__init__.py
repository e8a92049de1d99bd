"""Losses over logits that never exist whole, since they are worked through in chunks of rows.

`logits` is the public value, and `layers` checks one. `plan` plans a call, `chunks` forms each chunk's
logits, and `gradients` takes their gradient back through the layer. `passes` has the loops of forward and
backward, `operators` hides those from torch.compile, and `function` joins them for autograd.
"""
