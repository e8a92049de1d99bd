"""The folder of compiled code, which many processes share.

A file is `<cache>/<target>/<unit>.<key>/<compiler>.<checksum>.so`, or `.cubin`. The checksum is in the file
name so that one rename publishes both. It is checked before every load, because a truncated library does not
fail in dlopen: it kills the process with SIGBUS.
"""

import hashlib
import os
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from .errors import CacheError

_MOVE_IT = "set VCOLLECT_CACHE_DIR to a folder of your own"
_TRUST_IT = "set VCOLLECT_TRUST_CACHE=1 if you trust everyone who can write there"


def digest(data: bytes) -> str:
    """A short hash, for file names."""
    return hashlib.sha256(data).hexdigest()[:16]


def root() -> Path:
    """VCOLLECT_CACHE_DIR, or else vcollect/ in the user's cache folder. It need not exist yet."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "vcollect")
    folder = Path(os.environ.get("VCOLLECT_CACHE_DIR") or default)
    try:
        return folder.expanduser().resolve()
    except (OSError, RuntimeError) as error:  # a user with no home, or a loop of links
        raise CacheError(f"cannot find the cache folder {folder} ({error}): {_MOVE_IT}") from error


def check_writable() -> None:
    """Raise CacheError unless new code can be stored. Creates the cache folder."""
    with _explained("write to"):
        _make_folder(root())
        probe = root() / f"{uuid.uuid4().hex}.part"
        try:
            probe.write_bytes(b"\0")
        finally:
            probe.unlink(missing_ok=True)


def read(path: Path) -> bytes:
    """The content of a file that a `Slot` has given."""
    with _explained("read"):
        code = path.read_bytes()
    if not _matches_checksum(path, code):
        raise CacheError(f"{path} was damaged while it was in use: {_MOVE_IT} on a reliable file system")
    return code


def stored_files() -> list[Path]:
    """Every library and cubin in the cache."""
    return [path for suffix in (".so", ".cubin") for path in root().glob(f"*/*/*{suffix}")]


@dataclass(frozen=True, order=True)
class Slot:
    """The folder of one unit for one target, which holds a file for each compiler that has built it."""

    folder: str
    suffix: str

    def intact_files(self, compiler: str = "*") -> Iterator[Path]:
        """The undamaged files from `compiler`, or by default from any."""
        with _explained("read"):
            for path in sorted((root() / self.folder).glob(f"{compiler}.*{self.suffix}")):
                with suppress(FileNotFoundError):  # another process removed it as damaged
                    _check_private(path)
                    if _matches_checksum(path, path.read_bytes()):
                        yield path

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Keep other threads and processes from building this unit. A killed holder lets go.

        `filelock.FileLock` does not promise that. Where there is no flock it falls back to a marker file,
        which stays for good if its holder is killed on another node. Only releases later than torch requires
        can turn that off, and they install an audit hook that slows the whole process.
        """
        import fcntl  # absent on Windows, where this module must still import

        with _explained("write to"):
            _make_folder(root() / self.folder)
            descriptor = os.open(root() / self.folder / "lock", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            # Some cluster file systems have no flock. Ranks then repeat the work, which `store` makes safe.
            with suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            with suppress(OSError):  # closing is not enough if a forked child holds a copy
                fcntl.flock(descriptor, fcntl.LOCK_UN)
            os.close(descriptor)

    def store(self, compiler: str, code: bytes) -> Path:
        """Publish compiled code in one step, and remove damaged copies of it. Call it under `lock`."""
        folder = root() / self.folder
        path = folder / f"{compiler}.{digest(code)}{self.suffix}"
        partial = folder / f"{uuid.uuid4().hex}.part"
        with _explained("write to"):
            try:
                partial.touch(0o755)
                partial.write_bytes(code)
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)
            for other in folder.glob(f"*{self.suffix}"):
                with suppress(FileNotFoundError):
                    if not _matches_checksum(other, other.read_bytes()):
                        other.unlink()
        return path


@contextmanager
def _explained(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CacheError(
            f"cannot {action} the cache folder {root()} ({error.strerror}): "
            f"{_MOVE_IT} that is writable and has free space"
        ) from error


def _matches_checksum(path: Path, code: bytes) -> bool:
    return path.stem.endswith(f".{digest(code)}")


def _make_folder(folder: Path) -> None:
    # mkdir(parents=True) would leave the parents as open as the umask allows.
    for step in (*reversed(folder.parents), folder):
        if not step.is_dir():
            step.mkdir(0o755, exist_ok=True)
    _check_private(folder)


def _check_private(path: Path) -> None:
    """Refuse a path that another user could fill with code of their own, unless VCOLLECT_TRUST_CACHE is 1.

    Above the cache, a sticky folder such as /tmp is safe, and any owner is accepted: rootless containers
    show the system's folders as owned by "nobody".
    """
    if os.environ.get("VCOLLECT_TRUST_CACHE") == "1":
        return
    above = root().parents
    for step in (path, *path.parents):
        status = step.stat()
        if step not in above and status.st_uid not in (0, os.geteuid()):
            raise CacheError(
                f"{step} belongs to another user, so no code is loaded from it: {_MOVE_IT}, or {_TRUST_IT}"
            )
        if _others_can_write(status) and not (step in above and status.st_mode & stat.S_ISVTX):
            raise CacheError(
                f"other users can write to {step}, so no code is loaded from it: "
                f"{_MOVE_IT}, run `chmod go-w` on it if you trust what it holds, or {_TRUST_IT}"
            )


def _others_can_write(status: os.stat_result) -> bool:
    if status.st_mode & stat.S_IWOTH:
        return True
    return bool(status.st_mode & stat.S_IWGRP) and not _is_personal_group(status.st_gid)


def _is_personal_group(gid: int) -> bool:
    """Whether this is the user's group of one, for which many distributions set a umask of 002."""
    import grp
    import pwd

    try:
        user, group = pwd.getpwuid(os.geteuid()), grp.getgrgid(gid)
    except KeyError:
        return False
    return gid == user.pw_gid and group.gr_name == user.pw_name and set(group.gr_mem) <= {user.pw_name}
