"""Turns a fault in the data, which the kernels mark with NaN, into an error that says what it is."""

import math

import torch

from vcollect import _backend as backend
from vcollect._ops.losses.plan import Call
from vcollect._ranks import checks
from vcollect._ranks.columns import Coverage


def raise_any(
    call: Call, results: backend.Results, coverage: Coverage | None, params: backend.Params
) -> None:
    """It waits for the device. Call it after the last collective, so that no rank is left waiting."""
    row_status, denominator, checking = results["row_status"], params["denominator"], checks.active()
    # A fault on any rank of `batch` shows in the divisor.
    failed = math.isnan((results["divisor"] if "divisor" in results else row_status.sum()).item())
    message = None if coverage is None else coverage.coverage_error()
    if failed and message is None:
        if len(faulty := row_status.isnan().nonzero()):
            message = _row_error(call, coverage, params, tuple(faulty[0].tolist()))
        elif not 0 < (rounded := float(torch.as_tensor(denominator, dtype=call.plan.dtype))) < torch.inf:
            message = f"denominator is {rounded} while rows count; expected a positive number"
    if checking:
        checks.share_error(
            call.name, (call.vocab, call.batch), row_status, ValueError(message) if message else None
        )
    if message or failed:
        raise ValueError(
            message or "another rank has a bad label, mask or shard; vcollect.checked() names it"
        )


def _row_error(
    call: Call, coverage: Coverage | None, params: backend.Params, row: tuple[int, ...]
) -> str | None:
    disagreement = f"the ranks of vocab disagree on whether row {list(row)} counts"
    if not call.plan.loss.has_labels:
        if params["mask"] is None:
            return None
        return f"mask is neither 0 nor 1 in row {list(row)}" if int(params["mask"][row]) > 1 else disagreement
    label, ignored = int(params["labels"][row]), call.plan.loss.options["ignore_index"]
    if label == ignored:
        return disagreement
    classes = call.plan.columns.width if coverage is None else coverage.classes()
    found = f"target is {label} in row {list(row)}"
    if 0 <= label < classes:
        return f"{found} on this rank, but differs between the ranks of vocab; expected the same on all"
    expected = f"one of the {classes} classes, or the ignore_index {ignored}"
    message = f"{found}, which is out of range; expected {expected}"
    if call.vocab is None and label > 0:
        message += ". If the vocabulary is split across ranks, say so with sharding=Sharding(vocab=group)"
    return message
