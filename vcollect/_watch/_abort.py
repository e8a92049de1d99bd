"""After a fault, frees a rank from the calls that its backends will never finish."""

from __future__ import annotations

import os
import sys
import threading

from ._board import Fault
from ._ledger import Ledger

# Seconds after which a rank that NCCL does not let go of prints the report and exits.
_LAST_RESORT = 20.0


class Aborter:
    """Groups with no call in flight stay usable."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._lock = threading.Lock()
        self._done = threading.Event()

    def abort(self, fault: Fault) -> None:
        """For a thread of the program, which raises the fault next."""
        with self._lock:
            if self._done.is_set():
                return
            transports = {call.transport for call in self._ledger.open_calls() if call.launched}
            if any(transport.on_gpu for transport in transports):
                self._exit_unless_done(fault)  # NCCL cannot be aborted while it connects its ranks
            try:
                for transport in transports:
                    transport.abort()
            finally:
                self._done.set()

    def abort_from_outside(self, fault: Fault) -> None:
        """For the monitor, when the program is outside the watcher and may be blocked in a backend.

        Gloo makes such a wait raise. NCCL would let the program go on with garbage in the outputs, so it is
        not aborted: the program has some time to make another call, which raises the fault.
        """
        if any(call.transport.on_gpu for call in self._ledger.in_flight()):
            self._exit_unless_done(fault)
        else:
            self.abort(fault)

    def _exit_unless_done(self, fault: Fault) -> None:
        def wait_and_exit() -> None:
            if not self._done.wait(_LAST_RESORT):
                print(f"{fault[0].__name__}: {fault[1]}", file=sys.stderr, flush=True)
                os._exit(1)

        threading.Thread(target=wait_and_exit, name="vcollect-watch-exit", daemon=True).start()
