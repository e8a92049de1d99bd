"""The error for a package of which ranks would otherwise share the state."""

from __future__ import annotations

from .rule import top_level


class CannotSwap(RuntimeError):
    def __init__(self, module: str, reason: str, remedy: str | None = None) -> None:
        package = top_level(module)
        remedy = remedy or (
            f"Import {package} and the packages built on it only inside the function that the ranks run, so "
            "that each rank can import its own copy"
        )
        super().__init__(
            f"virtual ranks cannot each have their own state of {package}: {reason}. {remedy}. Or use "
            f"`vcollect run`, or real ranks. If no result depends on that state, pass share=[{package!r}]"
        )
