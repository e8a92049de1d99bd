"""A fake run predicts what real ranks measure on a GPU."""

import json

import measured_job
import pytest
from real_ranks import torchrun

from vcollect.virtual import run, trace


@pytest.mark.gpu
@pytest.mark.parametrize("parallelism", ["ddp", "fsdp"])
def test_the_peaks_and_the_collectives_are_those_of_two_nccl_ranks(parallelism, tmp_path):
    done = torchrun(2, measured_job.__file__, tmp_path, parallelism)
    assert done.returncode == 0, done.stdout + done.stderr
    with trace() as record:
        run(measured_job.train, 2, (parallelism,), fake=True)
    for rank in range(2):
        measured = json.loads((tmp_path / f"{rank}.json").read_text())
        print(f"{parallelism}: predicted {record.peak_memory[rank]:,}, measured {measured['peak']:,}")
        own = [entry for entry in record if entry.rank == rank]
        assert [[e.operation, list(e.group), list(e.shape), str(e.dtype)] for e in own] == measured["calls"]
        assert record.peak_memory[rank] == pytest.approx(measured["peak"], rel=0.05)
