"""Virtual ranks: ``torch.distributed`` code on several ranks in one process.

Each rank is a thread, and exactly one runs at a time. A rank hands over when it waits for a collective, so
runs are deterministic, and a deadlock is known the moment that no rank can run.
"""

from ._faults import CollectiveMismatch, Deadlock
from ._run import run
from ._trace import trace

__all__ = ["CollectiveMismatch", "Deadlock", "run", "trace"]
