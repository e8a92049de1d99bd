"""Checks that the library which a patch is about to change is one that it understands."""

import importlib.metadata


def require(distribution: str, versions: str, extra: str) -> str:
    """Returns the installed version, which is among `versions`. vcollect's `extra` installs such a one."""
    remedy = f'pip install "vcollect[{extra}]" installs one'
    try:
        installed = importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        raise ModuleNotFoundError(f"this patch needs a release of {distribution}; {remedy}") from None
    from packaging.specifiers import SpecifierSet  # each of the libraries depends on it

    if not SpecifierSet(versions).contains(installed, prereleases=True):
        raise NotImplementedError(
            f"vcollect cannot patch {distribution} {installed}; expected a release {versions}, and {remedy}"
        )
    return installed
