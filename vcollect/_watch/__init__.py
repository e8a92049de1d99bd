"""Watches real ranks for the faults that virtual ranks report, through the job's store.

`_hooks` and `_interceptor` catch each call, `_operators` describes it, `_ledger` publishes it on the `_board`
and compares it, and `_session` holds it until its other ranks have made it too. Meanwhile `_monitor` looks for
a deadlock. The comparison and the reports are those of `vcollect.virtual._agreement`.
"""

from ._watcher import Watcher, watch

__all__ = ["Watcher", "watch"]
