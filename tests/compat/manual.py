"""Runs the code on a page of the manual, so that the tests try what a reader would copy."""

import functools
import re
import types
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


@functools.cache
def code_of(page: str) -> types.SimpleNamespace:
    """Everything that the page's Python blocks define."""
    names = {"__name__": __name__}
    for block in re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL):
        exec(compile(block, page, "exec"), names)
    return types.SimpleNamespace(**names)
