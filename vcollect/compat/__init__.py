"""Functions with the signatures and conventions of other libraries. None needs that library installed."""

from vcollect.compat import megatron

__all__ = ["megatron"]
