"""Drop-ins for other libraries. Each imports its library only when it is called."""

from vcollect.compat import megatron, transformers

__all__ = ["megatron", "transformers"]
