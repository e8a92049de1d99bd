"""A fake run predicts what real ranks measure on a GPU."""

import json

import measured_job
import pytest
from real_ranks import torchrun

from vcollect.virtual import run, trace


@pytest.mark.gpu
def test_the_peaks_and_the_collectives_are_those_of_two_nccl_ranks(tmp_path):
    done = torchrun(2, measured_job.__file__, tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    predicted, measured = {}, {}
    for parallelism in ("ddp", "fsdp"):
        with trace() as record:
            run(measured_job.train, 2, (parallelism,), fake=True)
        for rank, peak in enumerate(record.peak_memory):
            calls = [[entry.operation, list(entry.shape)] for entry in record if entry.rank == rank]
            predicted[parallelism, rank] = {"peak": peak, "calls": calls}
            measured[parallelism, rank] = json.loads((tmp_path / f"{rank}.json").read_text())[parallelism]
    for key, real in measured.items():
        print(*key, f"predicted {predicted[key]['peak']:,}, measured {real['peak']:,}")
    for key, real in measured.items():
        assert predicted[key]["peak"] == pytest.approx(real["peak"], rel=0.05), key
        assert predicted[key]["calls"] == real["calls"], key
