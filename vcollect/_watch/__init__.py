"""Watches real ranks for the faults that virtual ranks report, through the job's store.

`_hooks` and `_interceptor` catch each call, and `_operators` describes it. `_ledger` publishes it on the
`_board`, the watcher's keys in the store, and compares it. `_session` holds the call until its other ranks
have made it too. Meanwhile `_monitor` looks for a deadlock. The comparison and the reports are those of
`vcollect.virtual._agreement`.
"""

from ._board import FAULTS
from ._watcher import Watcher, watch

__all__ = ["FAULTS", "Watcher", "watch"]
