"""What the main pytest session and its real ranks send each other, besides pytest's reports."""

import sys
import warnings
from typing import NamedTuple

import pytest


def address(item: pytest.Item | None) -> tuple[str, str] | None:
    """Names a test in any process. Node ids do not: they depend on the command line, and on xdist."""
    return (str(item.path), item.getmodpath()) if isinstance(item, pytest.Function) else None


class RankWarning(NamedTuple):
    """A warning as plain strings, since the main session may not have imported its category's module."""

    text: str
    categories: tuple[tuple[str, str], ...]  # the module and name of the category, and then of its bases
    filename: str
    line: int

    @classmethod
    def of(cls, recorded: warnings.WarningMessage) -> "RankWarning":
        categories = tuple((base.__module__, base.__name__) for base in recorded.category.__mro__)
        return cls(str(recorded.message), categories, recorded.filename, recorded.lineno)

    def report(self, item: pytest.Item) -> None:
        """Records it without filtering it again: the rank has applied the test's filters."""
        known = (getattr(sys.modules.get(module), name, None) for module, name in self.categories)
        category = next(each for each in known if isinstance(each, type) and issubclass(each, Warning))
        name = self.categories[0][1]
        text = self.text if category.__name__ == name else f"{name}: {self.text}"
        recorded = warnings.WarningMessage(text, category, self.filename, self.line)
        item.ihook.pytest_warning_recorded.call_historic(
            kwargs={"warning_message": recorded, "nodeid": item.nodeid, "when": "runtest", "location": None}
        )
