"""Reads the environment variables that every call has to look at."""

import os


def switches() -> tuple[object, object]:
    """Something that changes whenever VCOLLECT_BACKEND or VCOLLECT_CHECK does.

    `os.environ.get` raises and catches a KeyError for an unset name, which is a tenth of a small call.
    """
    try:
        encoded = os.environ._data  # type: ignore[attr-defined]
    except AttributeError:  # another mapping stands in for os.environ
        return os.environ.get("VCOLLECT_BACKEND"), os.environ.get("VCOLLECT_CHECK")
    return encoded.get(b"VCOLLECT_BACKEND"), encoded.get(b"VCOLLECT_CHECK")
