"""The loops of `forward` and `backward` as two torch operators, for torch.compile and torch.export.

Traced, a loop would be unrolled for one number of rows, and the compiler would find that backward's products
repeat forward's, and keep all the logits instead. An operator gets its plan as JSON, and its group by name.
"""

import functools
import json
from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed import distributed_c10d

from vcollect import _backend as backend
from vcollect import _tracing
from vcollect._ops import arguments
from vcollect._ops.linear import backward as late
from vcollect._ops.linear import forward as loop
from vcollect._ops.linear.chunks import Inputs, with_row_index
from vcollect._ops.linear.layers import Dtypes
from vcollect._ops.linear.plan import ChunkPlan, plan_reads
from vcollect._ops.losses.loss import Loss
from vcollect._ops.losses.plan import Call, LossPlan
from vcollect._ranks.columns import Columns

_DTYPES = {str(dtype): dtype for dtype in arguments.FLOAT_DTYPES}


def forward(call: Call, plan: ChunkPlan, inputs: Inputs, params: backend.Params) -> loop.Found:
    if not torch.compiler.is_compiling():
        return loop.forward(call, plan, inputs, params)
    results = torch.ops.vcollect.linear_forward(*_encode(call, plan, inputs, params))
    return dict(zip(loop.forward_types(call, plan, inputs, params), results, strict=True))


def backward(
    call: Call, plan: ChunkPlan, inputs: Inputs, params: backend.Params, may_overwrite: bool
) -> list[torch.Tensor]:
    if not torch.compiler.is_compiling():
        return late.backward(call, plan, inputs, params, may_overwrite)
    return list(torch.ops.vcollect.linear_backward(*_encode(call, plan, inputs, params)))


def _encode(call: Call, plan: ChunkPlan, inputs: Inputs, params: backend.Params) -> tuple[Any, ...]:
    of_loss = call.plan
    scheduled = {name: x for name, x in of_loss.params.items() if isinstance(x, torch.Tensor)}
    tensors = {**scheduled, **params}
    described = {
        "name": call.name,
        "vocab": None if call.vocab is None else call.vocab.group_name,
        "loss": of_loss.loss._replace(params={}, options={}),
        "columns": of_loss.columns,
        "dtype": of_loss.dtype,
        "is_padded": of_loss.is_padded,
        "has_picks": of_loss.has_picks,
        "numbers": {name: x for name, x in of_loss.params.items() if name not in scheduled},
        "scheduled": list(scheduled),
        "tensors": list(tensors),
        "chunks": plan,
    }
    return _to_json(_plain(described)), list(inputs), list(tensors.values())


def _plain(value: Any) -> Any:
    """What JSON can hold. A graph is specialised on any number that it had as a symbol."""
    if isinstance(value, dict):
        return {name: _plain(each) for name, each in value.items()}
    if isinstance(value, (tuple, list)):
        return [_plain(each) for each in value]
    if isinstance(value, torch.dtype):
        return str(value)
    return value if value is None or isinstance(value, str) else arguments.constant(value)


@_tracing.run_while_compiling
def _to_json(described: dict[str, Any]) -> str:
    return json.dumps(described)


@functools.lru_cache(256)
def _from_json(text: str) -> dict[str, Any]:
    def restored(value: Any) -> Any:
        if isinstance(value, list):
            return tuple(map(restored, value))
        return _DTYPES.get(value, value) if isinstance(value, str) else value

    return {name: restored(value) for name, value in json.loads(text).items()}


def _decode(text: str, tensors: Sequence[Any]) -> tuple[Call, ChunkPlan, dict[str, Any]]:
    """The call has no group yet."""
    found = _from_json(text)
    params = dict(zip(found["tensors"], tensors, strict=True))
    constants = {**found["numbers"], **{name: params.pop(name) for name in found["scheduled"]}}
    plan = LossPlan(
        Loss(*found["loss"]),
        "none",
        found["dtype"],
        Columns(*found["columns"]),
        gradient_scale=1,
        is_padded=found["is_padded"],
        has_picks=found["has_picks"],
        per_row=True,
        params=constants,
    )
    dtypes, *rest = found["chunks"]
    chunks = ChunkPlan(tuple(Dtypes(*each) for each in dtypes), *rest)
    return Call(found["name"], plan_reads(plan), None, None), chunks, params


def _on_its_ranks(call: Call, text: str) -> Call:
    name = _from_json(text)["vocab"]
    return call if name is None else call._replace(vocab=distributed_c10d._resolve_process_group(name))


def _forward(text: str, inputs: Inputs, tensors: Sequence[Any]) -> list[torch.Tensor]:
    call, plan, params = _decode(text, tensors)
    call = _on_its_ranks(call, text)
    with torch.no_grad():
        found = loop.forward(
            call, plan, inputs, with_row_index(call, plan, inputs[0], params), has_fixed_results=True
        )
    # The results of an operator may not share memory.
    names = loop.forward_types(call, plan, inputs, params)
    return [
        found[name].clone() if name in call.plan.loss.outputs else found[name].contiguous() for name in names
    ]


def _fake_forward(text: str, inputs: Inputs, tensors: Sequence[Any]) -> list[torch.Tensor]:
    call, plan, params = _decode(text, tensors)
    types = loop.forward_types(call, plan, inputs, params)
    return [inputs[0].new_empty(shape, dtype=dtype) for shape, dtype in types.values()]


def _backward(text: str, inputs: Inputs, tensors: Sequence[Any]) -> list[torch.Tensor]:
    call, plan, params = _decode(text, tensors)
    with torch.no_grad():
        return late.backward(_on_its_ranks(call, text), plan, inputs, params)


def _fake_backward(text: str, inputs: Inputs, tensors: Sequence[Any]) -> list[torch.Tensor]:
    needs = _decode(text, tensors)[1].needs
    return [x.new_empty(x.shape) for x, needed in zip(inputs, needs, strict=True) if needed]


_library = torch.library.Library("vcollect", "FRAGMENT")
for _name, _real, _fake in (
    ("linear_forward", _forward, _fake_forward),
    ("linear_backward", _backward, _fake_backward),
):
    _library.define(f"{_name}(str plan, Tensor?[] inputs, Tensor?[] tensors) -> Tensor[]")
    _library.impl(_name, _real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"vcollect::{_name}", _fake, lib=_library)
