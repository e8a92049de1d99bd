"""Loads single files of verl. Importing the package would need Ray and much else."""

import importlib.util
import sys
from pathlib import Path
from unittest import mock

# The files import these for their other functions, or to ask about a GPU.
UNUSED = ("tensordict", "transformers", "verl.utils.device")
# Where one of these is installed, verl hands its work over to it.
ABSENT = ("flash_attn", "torch_npu")


def load(path: str, name: str = "verl_file"):
    """Runs the file `path` of verl's package as a module called `name`."""
    spec = importlib.util.spec_from_file_location(
        name, Path(importlib.util.find_spec("verl").origin).parent / path
    )
    module = importlib.util.module_from_spec(spec)
    replacements = {name: mock.MagicMock(is_cuda_available=False) for name in UNUSED} | dict.fromkeys(ABSENT)
    originals = {name: sys.modules[name] for name in replacements if name in sys.modules}
    # mock.patch.dict would also forget the modules that the file really imports.
    sys.modules.update(replacements)
    try:
        spec.loader.exec_module(module)
    finally:
        for replaced in replacements:
            del sys.modules[replaced]
        sys.modules.update(originals)
    return module
