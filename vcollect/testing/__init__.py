"""Checks of sharded code against one device, on virtual ranks, and of the collectives of real ranks."""

from vcollect._watch import watch
from vcollect.testing._matches import assert_matches_single_device
from vcollect.testing._models.matches import assert_model_matches_single_device

__all__ = ["assert_matches_single_device", "assert_model_matches_single_device", "watch"]
