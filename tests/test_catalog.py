"""The catalog describes every operation, and an operation that is listed there needs nothing else."""

import dataclasses
import inspect

import pytest
import torch
from cli_calls import vcollect
from every_operation import choices

import vcollect as vc
from vcollect import _catalog
from vcollect._catalog.operation import Operation, Traffic
from vcollect._catalog.tensors import ROWS
from vcollect._cli.bench import rows, timing

# These place tensors on ranks, or check calls. They compute nothing that a reference could.
NOT_OPERATIONS = {"checked", "replicate", "shard", "shard_range", "unshard"}


def test_each_public_operation_is_listed_once():
    functions = {name for name in vc.__all__ if inspect.isfunction(getattr(vc, name))}
    listed = [operation.name for operation in _catalog.OPERATIONS if not operation.variant_of]
    assert sorted(listed) == sorted(functions - NOT_OPERATIONS)
    assert len({operation.name for operation in _catalog.OPERATIONS}) == len(_catalog.OPERATIONS)


@pytest.mark.parametrize("operation", _catalog.OPERATIONS, ids=lambda operation: operation.name)
def test_a_description_has_the_names_and_defaults_of_its_function(operation):
    parameters = dict(inspect.signature(operation.public_function()).parameters)
    if operation is _catalog.LinearTokenLoss:
        parameters |= inspect.signature(vc.LinearLogits).parameters
        parameters["advantage"] = parameters["row_args"]
    with_all_inputs = operation(**{name: True for name in choices(operation) if name.startswith("with_")})
    assert with_all_inputs.input_dims.keys() <= parameters.keys()
    for name, default in dataclasses.asdict(operation()).items():
        if not name.startswith("with_"):
            assert parameters[name].default in (default, inspect.Parameter.empty), name


class RowSum(Operation):
    name = "row_sum"
    input_dims = {"x": ROWS}  # noqa: RUF012
    result_dims = ROWS

    def random_inputs(self, randn, shape):
        return (randn(shape).abs(),)

    def reference(self, inputs):
        return inputs["x"].sum(-1)

    def traffic(self, shape, itemsize, backward):
        return Traffic(torch.Size(shape).numel() * itemsize)


@pytest.mark.parametrize(("factor", "code", "status"), [(1, 0, "ok"), (1.01, 1, "wrong")])
def test_listing_an_operation_is_enough_to_check_and_time_it(monkeypatch, factor, code, status):
    monkeypatch.setattr(vc, "row_sum", lambda x, sharding=None: factor * x.sum(-1), raising=False)
    monkeypatch.setattr(_catalog, "OPERATIONS", [RowSum])
    monkeypatch.setitem(rows.USUAL_LOGITS, "cpu", ((4, 8), torch.float32))
    monkeypatch.setitem(timing.CEILING_BYTES, "cpu", 2**14)
    monkeypatch.setattr(timing, "BATCH_SECONDS", 1e-4)

    verified = vcollect("verify", "--ranks=2", "--device=cpu", "--json")
    assert (verified.code, [check["operation"] for check in verified.json()["checks"]]) == (code, ["row_sum"])
    (row,) = vcollect("bench", "row_sum", "--device=cpu", "--no-compile", "--json").json()["rows"]
    assert (row["name"], row["status"], row["limit_us"] is None) == ("row_sum/forward", status, code == 1)
