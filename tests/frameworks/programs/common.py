"""What the programs in this folder share.

Each program has a `train(folder)` that returns what its rank has observed. Run as a script, with the folder
as its argument, it saves that. None knows of vcollect.
"""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist


def main(train):
    folder = Path(sys.argv[1])
    torch.save(train(folder / "out"), folder / f"{os.environ['RANK']}.pt")


def weights(model):
    return {name: weight.detach().cpu().clone() for name, weight in model.state_dict().items()}


def files_in(folder):
    """The files that the job has saved, once every rank has got here."""
    dist.barrier()
    files = sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())
    dist.barrier()
    return files


def regression():
    """A model with dropout, so that each rank's generator matters. The 14 samples leave a short batch."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Dropout(0.25), torch.nn.Linear(8, 1))
    return model, torch.utils.data.TensorDataset(torch.randn(14, 3), torch.randn(14, 1))
