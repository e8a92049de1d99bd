"""What can go wrong between the kernel sources and a loaded library."""


class BuildError(RuntimeError):
    """A native library could not be built or loaded. The message gives the cause and the fix."""


class MissingToolError(BuildError):
    """There is no usable compiler or ninja, and nothing prebuilt in the cache."""


class CacheError(BuildError):
    """The cache folder cannot be used: it is absent, read-only, full, or open to other users."""
