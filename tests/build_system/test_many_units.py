"""`build_missing` on many units: in parallel, within limits, and keeping what it has finished."""

import threading
from contextlib import contextmanager

import pytest
from stand_in import GXX, write_program

from vcollect._build import BuildError, Unit, build, build_missing, cache
from vcollect._build.nvrtc import Compiled, Nvrtc


def jobs_of(kind, count):
    return [kind.job(f"unit{index}") for index in range(count)]


def test_each_missing_unit_is_built_and_announced_once(cpu, cuda, compilations):
    cpu.path("unit0")
    jobs, lines = [*jobs_of(cpu, 2), *jobs_of(cuda, 2)], []
    paths = build_missing(jobs * 2, lines.append)
    assert compilations() == 4
    assert [line.split()[0] for line in lines] == ["[1/3]", "[2/3]", "[3/3]"]
    assert lines[0].endswith(f"{cpu.target.arch}/unit1")
    assert paths.keys() == set(jobs)
    assert sorted(paths.values()) == sorted(cache.stored_files())
    assert build_missing(jobs, pytest.fail) == paths


def test_each_unit_gets_its_own_code(kind):
    kinds = [type(kind)(kind.target, kind.source.replace("ANSWER", str(number))) for number in range(3)]
    build_missing([each.job() for each in kinds])
    assert [each.answer() for each in kinds] == [0, 1, 2]


def test_only_a_few_locks_are_held_at_once(kind, monkeypatch):
    monkeypatch.setenv("MAX_JOBS", "2")
    monkeypatch.setattr(build, "_UNITS_PER_NINJA_RUN", 2)
    lock, held, counts = cache.Slot.lock, set(), []

    @contextmanager
    def counted_lock(slot):
        with lock(slot):
            held.add(slot)
            counts.append(len(held))
            yield
            held.remove(slot)

    monkeypatch.setattr(cache.Slot, "lock", counted_lock)
    assert len(build_missing(jobs_of(kind, 5))) == len(counts) == 5
    assert max(counts) <= 2


def test_interrupted_build_keeps_what_it_finished(kind, compilations):
    def interrupt(line):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        build_missing(jobs_of(kind, 3), interrupt)
    kept, before = len(cache.stored_files()), compilations()
    assert kept >= 1
    build_missing(jobs_of(kind, 3))
    assert compilations() - before == 3 - kept


def test_failed_build_keeps_what_it_finished(kind, monkeypatch):
    monkeypatch.setenv("MAX_JOBS", "2")
    with pytest.raises(BuildError, match="wrong"):
        build_missing([kind.job("right"), (Unit("wrong", "#error\n"), kind.target)])
    assert [path.parent.name.partition(".")[0] for path in cache.stored_files()] == ["right"]


def test_max_jobs_limits_the_compilers_that_run_at_once(cpu, tmp_path, monkeypatch):
    # This compiler fails if another is at work, since only one of them can make the folder.
    busy = tmp_path / "busy"
    compiler = write_program(tmp_path / "c++", f'mkdir "{busy}" && "{GXX}" "$@" && rmdir "{busy}"')
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setenv("MAX_JOBS", "1")
    assert len(build_missing(jobs_of(cpu, 3))) == 3


def test_nvrtc_runs_in_max_jobs_threads_at_once(cuda, monkeypatch):
    monkeypatch.setenv("MAX_JOBS", "3")
    together, threads = threading.Barrier(3, timeout=60), set()

    def compile_together(*arguments):
        threads.add(threading.current_thread())
        together.wait()
        return Compiled(b"code", "")

    monkeypatch.setattr(Nvrtc, "compile", compile_together)
    build_missing(jobs_of(cuda, 9))
    assert len(threads) == 3
