"""Fuses a model's output layer with its loss, while the model runs its own `forward`.

`forward` wraps the model's. For one call, `layer` makes the output layer return `LazyLogits` and compute
nothing. Those, in `lazy`, follow what the model does to its logits, up to its cross-entropy.
"""
