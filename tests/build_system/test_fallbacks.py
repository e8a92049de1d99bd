"""What runs, and what is said, when the cache or the compiler cannot be used."""

import ctypes
import errno
import os
import pwd
import stat
import subprocess
import tempfile
import warnings
from pathlib import Path

import pytest
import torch
from stand_in import CPU, fail_with, remove_compilers, start_python

from vcollect import FallbackWarning
from vcollect._backend import selection
from vcollect._build import BuildError, CacheError, MissingToolError, forget, load_library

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


def assert_compiled_after_one_warning(kind, cause):
    with pytest.warns(FallbackWarning, match=f"private temporary folder: .*{cause}") as caught:
        assert kind.answer("first") == kind.answer("second") == 42
    assert len(caught) == 1
    assert Path(caught[0].filename).parent == Path(__file__).parent


def test_cache_in_a_shared_volume(kind, shared_volume, temporary_folder):
    assert_compiled_after_one_warning(
        kind, f"other users can write to {shared_volume},.*VCOLLECT_TRUST_CACHE=1"
    )
    assert not [path for path in shared_volume.rglob("*") if path.is_file()]
    assert not list(temporary_folder.iterdir())


def test_trusted_cache_in_a_shared_volume_is_used_silently(kind, shared_volume, compilations, monkeypatch):
    monkeypatch.setenv("VCOLLECT_TRUST_CACHE", "1")
    assert kind.answer() == 42
    assert shared_volume in kind.path().parents
    kind.path().chmod(0o777)  # Kubernetes opens up every file when it mounts the volume again
    forget()
    assert kind.answer() == 42
    assert compilations() == 1


@pytest.mark.parametrize("value", ["", "0", "false"])
def test_trust_has_to_be_given_explicitly(kind, open_cache, monkeypatch, value):
    monkeypatch.setenv("VCOLLECT_TRUST_CACHE", value)
    with pytest.raises(CacheError, match="other users can write"):
        kind.path()


@needs_root
def test_cache_of_another_user(kind, cache_folder, monkeypatch):
    path = kind.path()
    os.chown(cache_folder, STRANGER, STRANGER)
    assert_compiled_after_one_warning(kind, "belongs to another user.*VCOLLECT_TRUST_CACHE=1")
    monkeypatch.setenv("VCOLLECT_TRUST_CACHE", "1")
    assert kind.path() == path


def test_library_in_a_refused_cache_is_not_loaded(cpu, cache_folder, compilations):
    path = cpu.path()
    cache_folder.chmod(0o777)
    with pytest.warns(FallbackWarning):
        assert cpu.answer() == 42
    assert compilations() == 2
    assert str(path) not in Path("/proc/self/maps").read_text()


@pytest.mark.parametrize("code", [errno.EROFS, errno.EACCES, errno.EDQUOT], ids=errno.errorcode.get)
def test_home_that_cannot_be_written_to(kind, monkeypatch, tmp_path, code):
    (home := tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(home))
    for variable in ("VCOLLECT_CACHE_DIR", "XDG_CACHE_HOME"):
        monkeypatch.delenv(variable, raising=False)
    mkdir, fail = Path.mkdir, fail_with(code)
    monkeypatch.setattr(
        Path, "mkdir", lambda path, *a, **k: (fail if home in path.parents else mkdir)(path, *a, **k)
    )
    assert_compiled_after_one_warning(kind, f"{os.strerror(code)}.*VCOLLECT_CACHE_DIR")


def test_user_with_no_home(kind, monkeypatch):
    def unknown_user(uid):
        raise KeyError(uid)

    for variable in ("VCOLLECT_CACHE_DIR", "XDG_CACHE_HOME", "HOME"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr(pwd, "getpwuid", unknown_user)
    assert_compiled_after_one_warning(kind, "cannot find the cache folder.*VCOLLECT_CACHE_DIR")


def test_cache_that_is_a_file(kind, cache_folder):
    cache_folder.touch()
    assert_compiled_after_one_warning(kind, "VCOLLECT_CACHE_DIR")


def refuse_to_load_from(monkeypatch, folder):
    """Imitate a file system that is mounted noexec."""
    load, fail = ctypes.CDLL, fail_with(errno.EPERM)
    monkeypatch.setattr(ctypes, "CDLL", lambda path: (fail if folder in Path(path).parents else load)(path))


def test_cache_that_is_mounted_noexec(cpu, monkeypatch, cache_folder):
    refuse_to_load_from(monkeypatch, cache_folder)
    assert_compiled_after_one_warning(cpu, "noexec, set VCOLLECT_CACHE_DIR")


def test_temporary_folder_that_is_mounted_noexec_too(cpu, monkeypatch, open_cache, temporary_folder):
    refuse_to_load_from(monkeypatch, temporary_folder)
    with pytest.raises(BuildError, match=r"(?s)TMPDIR.*other users can write"):
        cpu.answer()
    assert not list(temporary_folder.iterdir())


def test_temporary_folder_is_private_under_an_open_umask(cpu, monkeypatch, open_cache):
    modes = []
    monkeypatch.setattr(ctypes, "CDLL", lambda path: modes.append(Path(path).parent.stat().st_mode))
    previous = os.umask(0)
    try:
        with pytest.warns(FallbackWarning):
            load_library(*cpu.job())
    finally:
        os.umask(previous)
    assert list(map(stat.S_IMODE, modes)) == [0o700]


def test_cubin_is_compiled_in_memory(cuda, open_cache, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    assert_compiled_after_one_warning(cuda, "other users can write")


def test_cache_warning_that_is_an_error_raises_every_time(kind, open_cache):
    with warnings.catch_warnings():
        warnings.simplefilter("error", FallbackWarning)
        for _ in range(2):
            with pytest.raises(FallbackWarning, match="cannot use its cache"):
                kind.answer()


# The child leaves through Python's exit handlers, and the parent without them.
FORKS = """
import os

kind.answer("first")
child = os.fork()
if child:
    os.waitpid(child, 0)
print(kind.answer("first"), kind.answer("second"), flush=True)
if child:
    os._exit(0)
"""


def test_forked_processes_warn_once_and_leave_nothing_behind(kind, open_cache, temporary_folder):
    environment = {**os.environ, "TMPDIR": str(temporary_folder)}
    process = start_python(FORKS, kind, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    stdout, stderr = process.communicate()
    assert stdout == "42 42\n42 42\n", stderr
    assert stderr.count("FallbackWarning") == 1
    assert not list(temporary_folder.iterdir())


def chosen(kind, name="first", device=CPU):
    return selection.load(kind.job(name)[0], device, selection.setting())


def test_refused_cache_is_no_failed_build(cpu, monkeypatch, open_cache):
    monkeypatch.setenv("VCOLLECT_BACKEND", "native")
    with pytest.warns(FallbackWarning, match="cannot use its cache"):
        assert chosen(cpu) is not None


def test_plain_torch_is_announced_once_for_each_kind_of_device(cpu, cuda, monkeypatch):
    remove_compilers(monkeypatch)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    for kind, device, fix in ((cpu, CPU, "install g"), (cuda, torch.device("cuda", 0), "`cuda` extra")):
        with pytest.warns(FallbackWarning, match=f"slower plain-torch backend on {device.type}: .*{fix}"):
            assert chosen(kind, "first", device) is None
        assert chosen(kind, "second", device) is None


def test_plain_torch_warning_that_is_an_error_raises_every_time(cpu, monkeypatch):
    remove_compilers(monkeypatch)
    with warnings.catch_warnings():
        warnings.simplefilter("error", FallbackWarning)
        for _ in range(2):
            with pytest.raises(FallbackWarning, match="plain-torch backend"):
                chosen(cpu)


def test_backend_variable_forbids_or_forces_plain_torch(cpu, monkeypatch, compilations):
    monkeypatch.setenv("VCOLLECT_BACKEND", "torch")
    assert chosen(cpu) is None
    assert compilations() == 0
    monkeypatch.setenv("VCOLLECT_BACKEND", "native")
    remove_compilers(monkeypatch)
    with pytest.raises(MissingToolError):
        chosen(cpu)
