"""Checks of sharded code against one device, on virtual ranks."""

from vcollect.testing._matches import assert_matches_single_device

__all__ = ["assert_matches_single_device"]
