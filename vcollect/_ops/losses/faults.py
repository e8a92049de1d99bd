"""Turns a fault in the data, which the kernels mark with NaN, into an error that says what it is."""

import math

import torch

from vcollect import _backend as backend
from vcollect._ops.losses.plan import Call
from vcollect._ranks import checks
from vcollect._ranks.columns import Coverage


def raise_any(
    call: Call,
    results: backend.Results,
    coverage: Coverage | None,
    params: backend.Params,
    known: str | None = None,
) -> None:
    """`known` is a fault that the caller has found.

    It waits for the device. Call it after the last collective, so that no rank is left waiting.
    """
    row_status, denominator, checking = results["row_status"], params["denominator"], checks.active()
    # A fault on any rank of `batch` shows in the divisor.
    failed = math.isnan((results["divisor"] if "divisor" in results else row_status.sum()).item())
    message = (None if coverage is None else coverage.coverage_error()) or known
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
    name, entry = call.plan.loss.labels_name, 1 if params.get("mask") is None else int(params["mask"][row])
    if entry > 1:
        return f"mask is neither 0 nor 1 in row {list(row)}"
    if name is None:
        return None if params["mask"] is None else disagreement
    ignored = call.plan.loss.options["ignore_index"]
    labels = [label for label in params["labels"][row].reshape(-1).tolist() if label != ignored]
    if not labels or not entry:
        return disagreement
    classes = call.plan.columns.width if coverage is None else coverage.classes()
    label = next((label for label in labels if not 0 <= label < classes), labels[0])
    found = f"{name} is {label} in row {list(row)}"
    if 0 <= label < classes:
        differs = "differs" if params.get("mask") is None else "it or the mask differs"
        return f"{found} on this rank, but {differs} between the ranks of vocab; expected the same on all"
    expected = f"one of the {classes} classes, or the ignore_index {ignored}"
    message = f"{found}, which is out of range; expected {expected}"
    if call.vocab is None and label > 0:
        message += ". If the vocabulary is split across ranks, say so with sharding=Sharding(vocab=group)"
    return message
