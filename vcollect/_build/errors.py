"""What can go wrong between the kernel sources and loaded code."""


class BuildError(RuntimeError):
    """A kernel could not be built or loaded. The message gives the cause and the fix."""


class MissingToolError(BuildError):
    """No installed compiler can build for this target, and nothing prebuilt is in the cache."""


class CacheError(BuildError):
    """The cache folder cannot be used: it is absent, read-only, full, or open to other users."""
