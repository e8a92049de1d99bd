"""Drop-ins for other libraries. Each imports its library only when it is called."""

from vcollect.compat import megatron, transformers, trl

__all__ = ["megatron", "transformers", "trl"]
