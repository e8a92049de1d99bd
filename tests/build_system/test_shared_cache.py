"""The cache under racing ranks, kills, damage, and folders that cannot be written or trusted."""

import errno
import fcntl
import grp
import os
import pwd
import select
import signal
import stat
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
from stand_in import GXX, fail_with, remove_compilers, start_python, write_program

from vcollect._build import CacheError, MissingToolError, build, cache

# The ranks are forked, since importing torch in each would take far longer than the build.
RANKS = """
import multiprocessing

Nvrtc.compile = logged_compile(pathlib.Path({log!r}))
context, count = multiprocessing.get_context("fork"), {count}
start = context.Barrier(count)

def rank():
    start.wait()
    assert kind.answer() == 42

ranks = [context.Process(target=rank) for _ in range(count)]
for process in ranks:
    process.start()
for process in ranks:
    process.join()
sys.exit(any(process.exitcode for process in ranks))
"""


def start_ranks(kind, count, log=os.devnull, **options):
    return start_python(RANKS.format(count=count, log=str(log)), kind, **options)


def test_eight_ranks_starting_cold_compile_once(kind, compilations, compilation_log):
    assert start_ranks(kind, 8, compilation_log).wait() == 0
    assert compilations() == 1


def test_eight_threads_starting_cold_compile_once(kind, compilations):
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda _: kind.answer(), range(8))) == [42] * 8
    assert compilations() == 1


def test_threads_agree_on_a_file_system_without_locks(kind, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", fail_with(errno.ENOSYS))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: kind.answer(), range(4))) == [42] * 4


def test_build_killed_halfway_does_not_block_the_next(cpu, monkeypatch, tmp_path):
    # The first time round, this compiler writes half a library, gives its id, and hangs.
    os.mkfifo(pipe := tmp_path / "pipe")
    body = f"""
        case "$*" in *-shared*) if [ -n "$HANG" ]; then
            for output; do :; done; echo half > "$output"; echo $$ > "{pipe}"; exec sleep 600
        fi;; esac
        exec "{GXX}" "$@"
    """
    monkeypatch.setenv("CXX", str(write_program(tmp_path / "c++", body)))
    environment = {**os.environ, "HANG": "1", "TMPDIR": str(tmp_path)}
    with pipe.open("r+b", buffering=0) as reader:
        ranks = start_ranks(cpu, 1, env=environment, start_new_session=True)
        while not select.select([reader], [], [], 0.1)[0]:
            assert ranks.poll() is None, "the build ended before it reached the compiler"
        compiler = int(reader.readline())
    try:
        os.killpg(ranks.pid, signal.SIGKILL)
        assert ranks.wait() == -signal.SIGKILL
        assert cpu.answer() == 42  # while the orphaned compiler still runs
    finally:
        os.kill(compiler, signal.SIGKILL)


KILLED_IN_NVRTC = """
import os, signal

Nvrtc.compile = lambda *arguments: os.kill(os.getpid(), signal.SIGKILL)
kind.answer()
"""


def test_process_killed_inside_nvrtc_does_not_block_the_next(cuda, cache_folder):
    assert start_python(KILLED_IN_NVRTC, cuda).wait() == -signal.SIGKILL
    assert [path.name for path in cache_folder.glob("*/*/*")] == ["lock"]
    assert cuda.answer() == 42


def test_child_that_inherits_a_lock_does_not_keep_it(cpu, cache_folder, monkeypatch):
    flock, descriptors = fcntl.flock, []
    monkeypatch.setattr(fcntl, "flock", lambda fd, operation: (descriptors.append(fd), flock(fd, operation)))
    with build.slot_of(*cpu.job()).lock():
        child = subprocess.Popen(["cat"], stdin=subprocess.PIPE, pass_fds=descriptors)
    with child, next(cache_folder.glob("*/*/lock")).open("w") as lock:
        flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # raises if the child still holds it
        assert child.poll() is None


def test_file_that_is_damaged_after_it_was_found_is_not_used(cuda):
    os.truncate(path := cuda.path(), 100)
    with pytest.raises(CacheError, match="damaged"):
        cache.read(path)


@pytest.mark.parametrize(
    "damage",
    [lambda data: data[: len(data) // 2], lambda data: b"", lambda data: data[:-64] + b"\xff" * 64],
    ids=["truncated", "empty", "overwritten"],
)
def test_damaged_code_is_built_again(kind, compilations, damage):
    path = kind.path()
    path.write_bytes(damage(path.read_bytes()))
    assert kind.answer() == 42
    assert compilations() == 2
    assert len(cache.stored_files()) == 1


def test_damaged_code_is_not_loaded_when_it_cannot_be_rebuilt(kind, monkeypatch):
    os.truncate(kind.path(), 1024)
    remove_compilers(monkeypatch)
    with pytest.raises(MissingToolError):
        kind.answer()


def test_read_only_cache_says_what_to_do(kind, monkeypatch):
    monkeypatch.setattr(Path, "mkdir", fail_with(errno.EROFS))
    with pytest.raises(CacheError, match=r"Read-only file system.*VCOLLECT_CACHE_DIR"):
        kind.path()


def test_read_only_cache_serves_what_another_compiler_built(cpu, monkeypatch):
    path = cpu.path()
    monkeypatch.setenv("CXX", f"{GXX} -g")
    monkeypatch.setattr(os, "open", fail_with(errno.EROFS))
    assert cpu.path() == path


def test_full_cache_says_what_to_do_and_leaves_no_partial_file(kind, monkeypatch, cache_folder):
    write = Path.write_bytes
    full = fail_with(errno.ENOSPC)
    monkeypatch.setattr(
        Path, "write_bytes", lambda path, data: full() if cache_folder in path.parents else write(path, data)
    )
    with pytest.raises(CacheError, match=r"No space left.*VCOLLECT_CACHE_DIR"):
        kind.path()
    assert [path.name for path in cache_folder.glob("*/*/*")] == ["lock"]


@pytest.mark.parametrize("level", range(5), ids=["file", "its folder", "target", "cache", "above the cache"])
def test_nothing_is_loaded_from_where_others_can_write(kind, level):
    path = kind.path()
    (path, *path.parents)[level].chmod(0o757)
    with pytest.raises(CacheError, match="other users can write"):
        kind.path()


def test_sticky_folder_is_safe_above_the_cache_but_not_as_the_cache(kind, cache_folder):
    cache_folder.parent.chmod(0o1777)
    assert kind.path().is_file()
    cache_folder.chmod(0o1777)
    with pytest.raises(CacheError, match="other users can write"):
        kind.path()


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give files away")
@pytest.mark.parametrize(
    ("owner", "mode", "cause"),
    [((4321, 0), 0o755, "belongs to another user"), ((0, 4321), 0o775, "other users can write")],
)
def test_cache_of_another_user_or_group_is_refused(kind, cache_folder, owner, mode, cause):
    kind.path()
    os.chown(cache_folder, *owner)
    cache_folder.chmod(mode)
    with pytest.raises(CacheError, match=cause):
        kind.path()


def test_only_the_users_group_of_one_may_write_to_the_cache(kind, monkeypatch, cache_folder):
    path = kind.path()
    cache_folder.chmod(0o775)
    user = SimpleNamespace(pw_name="ada", pw_gid=cache_folder.stat().st_gid)
    group = SimpleNamespace(gr_name="ada", gr_mem=[])
    monkeypatch.setattr(pwd, "getpwuid", lambda uid: user)
    monkeypatch.setattr(grp, "getgrgid", lambda gid: group)
    assert kind.path() == path
    group.gr_mem.append("bob")
    with pytest.raises(CacheError, match="other users can write"):
        kind.path()


def test_new_cache_is_private_under_an_open_umask(kind, monkeypatch, cache_folder):
    monkeypatch.setenv("VCOLLECT_CACHE_DIR", str(cache_folder / "deeper"))
    previous = os.umask(0)
    try:
        path = kind.path()
    finally:
        os.umask(previous)
    assert {stat.S_IMODE(step.stat().st_mode) for step in (path, *path.parents[:4])} == {0o755}


def test_cache_defaults_to_the_users_cache_folder(monkeypatch, tmp_path):
    monkeypatch.delenv("VCOLLECT_CACHE_DIR")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert cache.root() == tmp_path / ".cache" / "vcollect"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert cache.root() == tmp_path / "xdg" / "vcollect"
