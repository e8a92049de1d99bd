"""Every use of torch's private API by virtual ranks. To support a new torch, start here.

Nothing private is looked up at import, so a torch that moved something fails in `self_check`, by name.
"""

from .decompositions import repeatable_decompositions
from .devices import backward_within, cuda_is_usable, device_indices_through
from .fake import (
    FakeTensors,
    any_is_fake,
    forget_constants,
    forget_values,
    has_no_value,
    only_shapes,
    tensors_are_fake,
)
from .fake_cache import ShapeCache
from .fake_copies import copy_of_real, fake_copy
from .groups import PythonProcessGroup, PythonWork, release_work, unpack_reduce_op
from .identity import Identity
from .imports import import_locks, when_imported
from .memory import MemoryMeter
from .names import self_check
from .patches import virtualized
from .real_tensors import RealTensors, any_is_stale, may_write, refuse_to_replace
from .stand_ins import PARSE_MODULE_TO, gpu_stand_ins
from .state import attention_order, before_attention_order_is_set, slots
from .tensors import Unobserved, versions
from .threads import ThreadSettings, inheritance, rank_thread

__all__ = [
    "PARSE_MODULE_TO",
    "FakeTensors",
    "Identity",
    "MemoryMeter",
    "PythonProcessGroup",
    "PythonWork",
    "RealTensors",
    "ShapeCache",
    "ThreadSettings",
    "Unobserved",
    "any_is_fake",
    "any_is_stale",
    "attention_order",
    "backward_within",
    "before_attention_order_is_set",
    "copy_of_real",
    "cuda_is_usable",
    "device_indices_through",
    "fake_copy",
    "forget_constants",
    "forget_values",
    "gpu_stand_ins",
    "has_no_value",
    "import_locks",
    "inheritance",
    "may_write",
    "only_shapes",
    "rank_thread",
    "refuse_to_replace",
    "release_work",
    "repeatable_decompositions",
    "self_check",
    "slots",
    "tensors_are_fake",
    "unpack_reduce_op",
    "versions",
    "virtualized",
    "when_imported",
]
