"""The watcher on four real NCCL ranks, which share the GPUs that there are."""

import nccl_programs
import pytest
from faulty_programs import DEADLOCKS, MISMATCHES, RETURNING_RANKS
from watched_job import outcomes_of

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("programs", ["BLOCKING_FAULTS", "ASYNC_FAULTS"])
def test_each_fault_is_named(programs, tmp_path):
    outcomes = outcomes_of("nccl_programs", programs, tmp_path, "cuda")
    for program in getattr(nccl_programs, programs):
        kind = "CollectiveMismatch" if program in MISMATCHES else "Deadlock"
        words = (MISMATCHES | DEADLOCKS)[program].replace("device=cpu", "device=cuda")
        for rank, outcome in enumerate(outcomes[program.__name__]):
            if rank not in RETURNING_RANKS.get(program, ()):
                assert outcome.get("raised") == kind, outcome
                assert words in outcome["text"]
                assert "faulty_programs.py:" in outcome["text"]
                assert "an unknown line" not in outcome["text"]


def test_correct_programs_raise_no_alarm(tmp_path):
    outcomes = outcomes_of("nccl_programs", "SOUND", tmp_path, "cuda")
    assert len(outcomes) == len(nccl_programs.SOUND)
    for name, ranks in outcomes.items():
        for outcome in ranks:
            assert "returned" in outcome, f"{name}: {outcome['traceback']}"
