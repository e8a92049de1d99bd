"""Gives a fault to the program, and frees the rank from the calls that its backends will never finish."""

from __future__ import annotations

import ctypes
import os
import sys
import threading
from typing import NoReturn

from ._board import Fault
from ._ledger import Ledger

# Seconds after which a rank that NCCL does not let go of prints the report and exits.
_LAST_RESORT = 20.0


class Rescue:
    def __init__(self, ledger: Ledger, owner: int) -> None:
        self._ledger, self._owner = ledger, owner
        self._raised = threading.Event()
        self._aborting = threading.Lock()
        self._aborted = threading.Event()

    @property
    def raised(self) -> bool:
        return self._raised.is_set()

    def raise_here(self, fault: Fault) -> NoReturn:
        self._raised.set()
        self._abort(fault, interrupt=False)
        error_type, report = fault
        raise error_type(report)

    def interrupt(self, fault: Fault) -> None:
        """For a rank that is outside the watcher, and perhaps blocked in a backend or on its GPU."""
        if not self.raised:
            self._abort(fault, interrupt=True)

    def _abort(self, fault: Fault, *, interrupt: bool) -> None:
        """Groups with no call in flight stay usable."""
        with self._aborting:
            if self._aborted.is_set():
                return
            transports = {call.transport for call in self._ledger.open_calls() if call.launched}
            if any(transport.on_gpu for transport in transports):
                threading.Thread(target=self._exit_if_stuck, args=(fault,), daemon=True).start()
                if interrupt:
                    self._raise_in_owner(fault)
            try:
                for transport in transports:
                    transport.abort()
            finally:
                self._aborted.set()

    def _raise_in_owner(self, fault: Fault) -> None:
        """After an abort NCCL's outputs hold garbage, and nothing would keep the program from using them."""
        error_type, report = fault

        def initialise(error: RuntimeError, *_: object) -> None:
            self._raised.set()
            error_type.__init__(error, report)

        # Python raises only a class in another thread, so the report has to be part of that class.
        fields = {"__init__": initialise, "__module__": error_type.__module__}
        with_report = type(error_type.__name__, (error_type,), fields)
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(self._owner), ctypes.py_object(with_report))

    def _exit_if_stuck(self, fault: Fault) -> None:
        """NCCL cannot be aborted while it connects its ranks, which it does in a group's first call."""
        if not (self._aborted.wait(_LAST_RESORT) and self._raised.wait(_LAST_RESORT)):
            print(f"{fault[0].__name__}: {fault[1]}", file=sys.stderr, flush=True)
            os._exit(1)
