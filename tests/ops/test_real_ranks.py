"""Runs every `on_ranks` test again in real processes. Under torchrun, this file is the program."""

import importlib
import os
import sys
from pathlib import Path

import pytest
from real_ranks import torchrun

HERE = Path(__file__).parent


@pytest.mark.parametrize("world_size", [2, 3, 4])
def test_on_real_ranks(device, world_size):
    result = torchrun(world_size, __file__, device, timeout=400, env={"VCOLLECT_BACKEND": "native"})
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"passed on {'nccl' if device == 'cuda' else 'gloo'}" in result.stdout


def main(device_type):
    import harness
    import torch.distributed as dist

    from vcollect._cli.ranks import real_ranks

    for path in sorted([*HERE.glob("test_*.py"), *HERE.parent.glob("compat/test_*.py")]):
        sys.path.append(str(path.parent))
        importlib.import_module(path.stem)
    with real_ranks(device_type):
        bodies = [body for body, sizes in harness.RANK_TESTS if int(os.environ["WORLD_SIZE"]) in sizes]
        assert bodies
        for body in bodies:
            body(device_type)
        print(f"{len(bodies)} tests passed on {dist.get_backend()}")


if __name__ == "__main__":
    main(sys.argv[1])
