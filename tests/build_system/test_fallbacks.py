"""What runs, and what is said, when the cache or the compiler cannot be used."""

import ctypes
import errno
import os
import pwd
import stat
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import pytest
import torch
from stand_in import CPU, REQUEST, fail_with, forget, remove_compilers

from vcollect import FallbackWarning
from vcollect._backend import build, selection

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give files away")
STRANGER = 4321  # neither this user nor this user's group


@pytest.fixture
def temporary_folder(monkeypatch, tmp_path):
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


@pytest.fixture
def open_cache(cache_folder):
    cache_folder.mkdir()
    cache_folder.chmod(0o777)


@pytest.fixture(
    params=[
        pytest.param((0, STRANGER, 0o2775), id="project folder or fsGroup volume", marks=needs_root),
        pytest.param((-1, -1, 0o777), id="emptyDir volume"),
    ]
)
def shared_volume(request, monkeypatch, tmp_path):
    """A folder that others can write to, with the user's own cache inside it."""
    user, group, mode = request.param
    (volume := tmp_path / "volume").mkdir()
    os.chown(volume, user, group)
    volume.chmod(mode)
    monkeypatch.setenv("VCOLLECT_CACHE_DIR", str(volume / "me" / "cache"))
    return volume


def chosen(dtype=torch.float32):
    return selection.library("logsumexp", (dtype,), CPU, selection.setting())


def assert_native_after_one_warning(cause):
    with pytest.warns(FallbackWarning, match=f"private temporary folder: .*{cause}") as caught:
        libraries = chosen(torch.float32), chosen(torch.float16)
    assert len(caught) == 1
    assert caught[0].filename == __file__
    assert selection.backend_name(CPU) == "cpu"
    for library, name in zip(libraries, (b"logsumexp f32", b"logsumexp f16"), strict=True):
        library.defines.restype = ctypes.c_char_p
        assert library.defines().startswith(name)


def test_cache_in_a_shared_volume(shared_volume, temporary_folder):
    assert_native_after_one_warning(f"other users can write to {shared_volume},.*VCOLLECT_TRUST_CACHE=1")
    assert not list(shared_volume.rglob("*.so"))
    assert not list(temporary_folder.iterdir())


def test_trusted_cache_in_a_shared_volume_is_used_silently(shared_volume, compilations, monkeypatch):
    monkeypatch.setenv("VCOLLECT_TRUST_CACHE", "1")
    assert chosen().answer() == 42
    (library,) = shared_volume.rglob("*.so")
    library.chmod(0o777)  # Kubernetes opens up every file when it mounts the volume again
    forget()
    assert chosen().answer() == 42
    assert compilations() == 1


@pytest.mark.parametrize("value", ["", "0", "false"])
def test_trust_has_to_be_given_explicitly(open_cache, monkeypatch, value):
    monkeypatch.setenv("VCOLLECT_TRUST_CACHE", value)
    with pytest.raises(build.CacheError, match="other users can write"):
        build.library_path(*REQUEST)


@needs_root
def test_cache_of_another_user(cache_folder, monkeypatch):
    path = build.library_path(*REQUEST)
    os.chown(cache_folder, STRANGER, STRANGER)
    assert_native_after_one_warning("belongs to another user.*VCOLLECT_TRUST_CACHE=1")
    monkeypatch.setenv("VCOLLECT_TRUST_CACHE", "1")
    assert build.library_path(*REQUEST) == path


def test_library_in_a_refused_cache_is_not_loaded(cache_folder, compilations):
    path = build.library_path(*REQUEST)
    cache_folder.chmod(0o777)
    with pytest.warns(FallbackWarning):
        assert chosen().answer() == 42
    assert compilations() == 2
    assert str(path) not in Path("/proc/self/maps").read_text()


@pytest.mark.parametrize("code", [errno.EROFS, errno.EACCES, errno.EDQUOT], ids=errno.errorcode.get)
def test_home_that_cannot_be_written_to(monkeypatch, tmp_path, code):
    (home := tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(home))
    for variable in ("VCOLLECT_CACHE_DIR", "XDG_CACHE_HOME"):
        monkeypatch.delenv(variable, raising=False)
    mkdir, fail = Path.mkdir, fail_with(code)
    monkeypatch.setattr(
        Path, "mkdir", lambda path, *a, **k: (fail if home in path.parents else mkdir)(path, *a, **k)
    )
    assert_native_after_one_warning(f"{os.strerror(code)}.*VCOLLECT_CACHE_DIR")


def test_user_with_no_home(monkeypatch):
    def unknown_user(uid):
        raise KeyError(uid)

    for variable in ("VCOLLECT_CACHE_DIR", "XDG_CACHE_HOME", "HOME"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr(pwd, "getpwuid", unknown_user)
    assert_native_after_one_warning("cannot find the cache folder.*VCOLLECT_CACHE_DIR")


def test_cache_that_is_a_file(cache_folder):
    cache_folder.touch()
    assert_native_after_one_warning("VCOLLECT_CACHE_DIR")


def refuse_to_load_from(monkeypatch, folder):
    """Imitate a file system that is mounted noexec."""
    load, fail = ctypes.CDLL, fail_with(errno.EPERM)
    monkeypatch.setattr(ctypes, "CDLL", lambda path: (fail if folder in Path(path).parents else load)(path))


def test_cache_that_is_mounted_noexec(monkeypatch, cache_folder):
    refuse_to_load_from(monkeypatch, cache_folder)
    assert_native_after_one_warning("noexec, set VCOLLECT_CACHE_DIR")


def test_temporary_folder_that_is_mounted_noexec_too(monkeypatch, open_cache, temporary_folder):
    refuse_to_load_from(monkeypatch, temporary_folder)
    with pytest.warns(FallbackWarning, match=r"(?s)plain-torch.*TMPDIR.*other users can write") as caught:
        assert chosen() is None
    assert len(caught) == 1
    assert not list(temporary_folder.iterdir())


def test_temporary_folder_is_private_under_an_open_umask(monkeypatch, open_cache):
    modes = []
    monkeypatch.setattr(ctypes, "CDLL", lambda path: modes.append(Path(path).parent.stat().st_mode))
    previous = os.umask(0)
    try:
        with pytest.warns(FallbackWarning):
            build.load(*REQUEST)
    finally:
        os.umask(previous)
    assert list(map(stat.S_IMODE, modes)) == [0o700]


def test_refused_cache_is_no_failed_build(monkeypatch, open_cache):
    monkeypatch.setenv("VCOLLECT_BACKEND", "native")
    assert_native_after_one_warning("other users can write")


# The child leaves through Python's exit handlers, and the parent without them.
FORKS = """
import os, pathlib, sys, torch
from vcollect._backend import build

build.source_folder = lambda: pathlib.Path(sys.argv[1])
answer = lambda dtype: build.load("logsumexp", (dtype,), torch.device("cpu")).answer()
answer(torch.float32)
child = os.fork()
if child:
    os.waitpid(child, 0)
print(answer(torch.float32), answer(torch.float16), flush=True)
if child:
    os._exit(0)
"""


def test_forked_processes_warn_once_and_leave_nothing_behind(open_cache, source_folder, temporary_folder):
    finished = subprocess.run(
        [sys.executable, "-c", FORKS, source_folder],
        cwd=Path(build.__file__).parents[2],
        env={**os.environ, "TMPDIR": str(temporary_folder)},
        capture_output=True,
        text=True,
    )
    assert finished.stdout == "42 42\n42 42\n", finished.stderr
    assert finished.stderr.count("FallbackWarning") == 1
    assert not list(temporary_folder.iterdir())


def test_plain_torch_is_announced_once_for_each_kind_of_device(monkeypatch):
    remove_compilers(monkeypatch)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    for device in (CPU, torch.device("cuda")):
        with pytest.warns(FallbackWarning, match=f"slower plain-torch backend on {device}: .*install g"):
            assert selection.library("logsumexp", (torch.float32,), device, None) is None
        assert selection.library("logsumexp", (torch.float16,), device, None) is None


def test_fallback_warning_that_is_an_error_raises_every_time(monkeypatch, open_cache):
    with warnings.catch_warnings():
        warnings.simplefilter("error", FallbackWarning)
        for _ in range(2):
            with pytest.raises(FallbackWarning, match="cannot use its cache"):
                chosen()
        remove_compilers(monkeypatch)
        for _ in range(2):
            with pytest.raises(FallbackWarning, match="plain-torch backend"):
                chosen()


def test_backend_variable_forbids_or_forces_plain_torch(monkeypatch, compilations):
    monkeypatch.setenv("VCOLLECT_BACKEND", "torch")
    assert chosen() is None
    assert compilations() == 0
    monkeypatch.setenv("VCOLLECT_BACKEND", "native")
    remove_compilers(monkeypatch)
    with pytest.raises(build.MissingToolError):
        chosen()
