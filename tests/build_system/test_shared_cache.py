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
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
from stand_in import GXX, REQUEST, fail_with, remove_compilers, write_program

from vcollect._backend import build, cache

# The ranks are forked, since importing torch in each would take far longer than the build.
RANKS = """
import multiprocessing, pathlib, sys, torch
from vcollect._backend import build

build.source_folder = lambda: pathlib.Path(sys.argv[1])
context, count = multiprocessing.get_context("fork"), int(sys.argv[2])
start = context.Barrier(count)

def rank():
    start.wait()
    assert build.load("logsumexp", (torch.float32,), torch.device("cpu")).answer() == 42

ranks = [context.Process(target=rank) for _ in range(count)]
for process in ranks:
    process.start()
for process in ranks:
    process.join()
sys.exit(any(process.exitcode for process in ranks))
"""


def start_ranks(source_folder, count, **options):
    command = [sys.executable, "-c", RANKS, str(source_folder), str(count)]
    return subprocess.Popen(command, cwd=Path(build.__file__).parents[2], **options)


def test_eight_ranks_starting_cold_compile_once(compilations, source_folder):
    assert start_ranks(source_folder, 8).wait() == 0
    assert compilations() == 1


def test_eight_threads_starting_cold_compile_once(compilations):
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda _: build.load(*REQUEST).answer(), range(8))) == [42] * 8
    assert compilations() == 1


def test_threads_agree_on_a_file_system_without_locks(monkeypatch):
    monkeypatch.setattr(fcntl, "flock", fail_with(errno.ENOSYS))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: build.load(*REQUEST).answer(), range(4))) == [42] * 4


def test_build_killed_halfway_does_not_block_the_next(monkeypatch, tmp_path, source_folder):
    # The first time round, this compiler writes half a library, gives its id, and hangs.
    os.mkfifo(pipe := tmp_path / "pipe")
    body = f"""
        case "$*" in *VC_KERNEL*) if [ -n "$HANG" ]; then
            for output; do :; done; echo half > "$output"; echo $$ > "{pipe}"; exec sleep 600
        fi;; esac
        exec "{GXX}" "$@"
    """
    monkeypatch.setenv("CXX", str(write_program(tmp_path / "c++", body)))
    environment = {**os.environ, "HANG": "1", "TMPDIR": str(tmp_path)}
    with pipe.open("r+b", buffering=0) as reader:
        ranks = start_ranks(source_folder, 1, env=environment, start_new_session=True)
        while not select.select([reader], [], [], 0.1)[0]:
            assert ranks.poll() is None, "the build ended before it reached the compiler"
        compiler = int(reader.readline())
    try:
        os.killpg(ranks.pid, signal.SIGKILL)
        assert ranks.wait() == -signal.SIGKILL
        assert build.load(*REQUEST).answer() == 42  # while the orphaned compiler still runs
    finally:
        os.kill(compiler, signal.SIGKILL)


@pytest.mark.parametrize(
    "damage",
    [lambda data: data[: len(data) // 2], lambda data: b"", lambda data: data[:-64] + b"\xff" * 64],
    ids=["truncated", "empty", "overwritten"],
)
def test_damaged_library_is_built_again(compilations, cache_folder, damage):
    path = build.library_path(*REQUEST)
    path.write_bytes(damage(path.read_bytes()))
    assert build.load(*REQUEST).answer() == 42
    assert compilations() == 2
    assert len(list(cache_folder.rglob("*.so"))) == 1


def test_damaged_library_is_not_loaded_when_it_cannot_be_rebuilt(monkeypatch):
    os.truncate(build.library_path(*REQUEST), 4096)
    remove_compilers(monkeypatch)
    with pytest.raises(build.MissingToolError):
        build.load(*REQUEST)


def test_read_only_cache_says_what_to_do(monkeypatch):
    monkeypatch.setattr(Path, "mkdir", fail_with(errno.EROFS))
    with pytest.raises(build.CacheError, match=r"Read-only file system.*VCOLLECT_CACHE_DIR"):
        build.library_path(*REQUEST)


def test_read_only_cache_serves_what_another_compiler_built(monkeypatch):
    path = build.library_path(*REQUEST)
    monkeypatch.setenv("CXX", f"{GXX} -g")
    monkeypatch.setattr(os, "open", fail_with(errno.EROFS))
    assert build.library_path(*REQUEST) == path


def test_full_cache_says_what_to_do_and_leaves_no_partial_file(monkeypatch, cache_folder):
    write = Path.write_bytes
    full = fail_with(errno.ENOSPC)
    monkeypatch.setattr(
        Path, "write_bytes", lambda path, data: full() if cache_folder in path.parents else write(path, data)
    )
    with pytest.raises(build.CacheError, match=r"No space left.*VCOLLECT_CACHE_DIR"):
        build.library_path(*REQUEST)
    assert {path.suffix for path in cache_folder.glob("*/*")} == {".lock"}


@pytest.mark.parametrize("level", range(4), ids=["library", "its folder", "cache", "above the cache"])
def test_nothing_is_loaded_from_where_others_can_write(level):
    path = build.library_path(*REQUEST)
    (path, *path.parents)[level].chmod(0o757)
    with pytest.raises(build.CacheError, match="other users can write"):
        build.library_path(*REQUEST)


def test_sticky_folder_is_safe_above_the_cache_but_not_as_the_cache(cache_folder):
    cache_folder.parent.chmod(0o1777)
    assert build.library_path(*REQUEST).is_file()
    cache_folder.chmod(0o1777)
    with pytest.raises(build.CacheError, match="other users can write"):
        build.library_path(*REQUEST)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give files away")
@pytest.mark.parametrize(
    ("owner", "mode", "cause"),
    [((4321, 0), 0o755, "belongs to another user"), ((0, 4321), 0o775, "other users can write")],
)
def test_cache_of_another_user_or_group_is_refused(cache_folder, owner, mode, cause):
    build.library_path(*REQUEST)
    os.chown(cache_folder, *owner)
    cache_folder.chmod(mode)
    with pytest.raises(build.CacheError, match=cause):
        build.library_path(*REQUEST)


def test_only_the_users_group_of_one_may_write_to_the_cache(monkeypatch, cache_folder):
    path = build.library_path(*REQUEST)
    cache_folder.chmod(0o775)
    user = SimpleNamespace(pw_name="ada", pw_gid=cache_folder.stat().st_gid)
    group = SimpleNamespace(gr_name="ada", gr_mem=[])
    monkeypatch.setattr(pwd, "getpwuid", lambda uid: user)
    monkeypatch.setattr(grp, "getgrgid", lambda gid: group)
    assert build.library_path(*REQUEST) == path
    group.gr_mem.append("bob")
    with pytest.raises(build.CacheError, match="other users can write"):
        build.library_path(*REQUEST)


def test_new_cache_is_private_under_an_open_umask(monkeypatch, cache_folder):
    monkeypatch.setenv("VCOLLECT_CACHE_DIR", str(cache_folder / "deeper"))
    previous = os.umask(0)
    try:
        path = build.library_path(*REQUEST)
    finally:
        os.umask(previous)
    assert {stat.S_IMODE(step.stat().st_mode) for step in (path, *path.parents[:3])} == {0o755}


def test_cache_defaults_to_the_users_cache_folder(monkeypatch, tmp_path):
    monkeypatch.delenv("VCOLLECT_CACHE_DIR")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert cache.root() == tmp_path / ".cache" / "vcollect"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert cache.root() == tmp_path / "xdg" / "vcollect"
