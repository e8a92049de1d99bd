"""What a first call builds, and when a later one builds again."""

import ctypes
import shutil
import subprocess
import tempfile

import pytest
import torch
from stand_in import GXX, Kind, remove_compilers, remove_cxx, set_answer

from vcollect._build import (
    BuildError,
    MissingToolError,
    Target,
    Unit,
    build,
    cache,
    driver,
    find_prebuilt,
    forget,
    included_files,
    load_cubin,
    load_library,
)


def plant(job, compiler="cuda13-other", code=b"code"):
    """Put a file in the cache as if another compiler had built it."""
    slot = build.slot_of(*job)
    with slot.lock():
        return slot.store(compiler, code)


def test_first_call_silently_builds_only_what_it_uses(kind, capfd):
    assert kind.answer() == 42
    assert cache.stored_files() == [kind.path()]
    assert capfd.readouterr() == ("", "")


def test_library_is_memoised_releases_the_gil_and_hides_its_other_symbols(cpu):
    library = load_library(*cpu.job())
    assert load_library(*cpu.job()) is library
    assert type(library) is ctypes.CDLL
    assert not hasattr(library, "hidden")


def test_cubin_is_memoised_machine_code_and_needs_no_program_or_temporary_folder(cuda, monkeypatch, tmp_path):
    remove_cxx(monkeypatch)
    monkeypatch.setattr(subprocess, "Popen", lambda command, **_: pytest.fail(f"ran {command}"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    cubin = load_cubin(*cuda.job())
    assert cubin.startswith(b"\x7fELF")
    assert load_cubin(*cuda.job()) is cubin


def test_warm_start_compiles_nothing_and_runs_no_process(kind, compilations, monkeypatch):
    kind.path()
    forget()
    monkeypatch.setattr(subprocess, "Popen", lambda command, **_: pytest.fail(f"ran {command}"))
    assert kind.answer() == 42
    assert compilations() == 1


def test_edit_of_an_indirectly_included_header_builds_again(kind, source_folder):
    assert kind.answer() == 42
    set_answer(source_folder, 43)
    forget()
    assert kind.answer() == 43


def test_edit_of_a_header_that_is_not_included_builds_nothing(kind, source_folder, compilations):
    kind.path()
    (source_folder / "unused.h").write_text("#error not included\n")
    forget()
    assert kind.answer() == 42
    assert compilations() == 1


def test_another_source_under_the_same_name_builds_again(kind):
    assert kind.answer() == 42
    assert Kind(kind.target, kind.source.replace("ANSWER", "7")).answer() == 7


def test_headers_may_include_each_other(kind, source_folder):
    (source_folder / "number.h").write_text('#pragma once\n  #  include "other.h"\n')
    (source_folder / "other.h").write_text('#pragma once\n#include "number.h"\n#define ANSWER 5  // not π\n')
    assert kind.answer() == 5


def test_include_that_the_key_would_miss_does_not_compile(kind, source_folder):
    (source_folder / "number.h").write_text('#define FILE "other.h"\n#include FILE\n')
    (source_folder / "other.h").write_text("#define ANSWER 5\n")
    with pytest.raises(BuildError, match=r"other\.h"):
        kind.answer()


def test_header_in_the_working_folder_is_not_taken(kind, monkeypatch, tmp_path):
    set_answer(tmp_path, 13)
    monkeypatch.chdir(tmp_path)
    assert kind.answer() == 42


def test_a_process_keeps_the_sources_it_started_with(kind, source_folder):
    unit = Unit("any", '#include "number.h"')
    files = included_files(unit)
    set_answer(source_folder, 43)
    assert kind.answer() == 42
    assert included_files(unit) == files == {"number.h": "#pragma once\n#define ANSWER 42\n"}


@pytest.mark.parametrize("name", ["", "a/b", "..", "a b", "a*", "a\n"])
def test_name_that_is_unsafe_in_a_path_is_refused(name):
    with pytest.raises(ValueError, match="letters, digits"):
        Unit(name, "")


def test_another_compiler_or_flag_builds_again(cpu, compilations, monkeypatch):
    paths = {cpu.path()}
    for command in (GXX, f"{GXX} -g"):
        monkeypatch.setenv("CXX", command)
        paths.add(cpu.path())
    assert len(paths) == 3


def test_another_nvrtc_builds_again(cuda, monkeypatch):
    first = cuda.path()
    monkeypatch.setattr(build.find_nvrtc(cuda.target), "fingerprint", "a later release")
    assert cuda.path() != first


def test_compile_error_shows_the_compilers_message_and_caches_nothing(kind, source_folder):
    (source_folder / "number.h").write_text("#error no answer today\n")
    with pytest.raises(BuildError, match=r"(?s)did not compile.*number\.h.*no answer today") as caught:
        kind.answer()
    assert not isinstance(caught.value, MissingToolError)
    assert not cache.stored_files()


def test_missing_compiler_says_what_to_install(kind, monkeypatch):
    remove_compilers(monkeypatch)
    with pytest.raises(MissingToolError, match="`cuda` extra" if kind.target.is_cuda else r"install g\+\+"):
        kind.answer()


def test_prebuilt_code_loads_without_a_compiler(kind, monkeypatch):
    kind.path()
    remove_compilers(monkeypatch)
    assert kind.answer() == 42


def test_prebuilt_code_of_other_sources_is_not_used(kind, monkeypatch, source_folder):
    kind.path()
    remove_compilers(monkeypatch)
    set_answer(source_folder, 43)
    forget()
    with pytest.raises(MissingToolError):
        kind.answer()


@pytest.mark.parametrize(
    ("built", "machine", "runs"),
    [
        ("x86-64-v3", "x86-64-v4", True),
        ("x86-64-v4", "x86-64-v3", False),
        ("sm_80", "sm_89", True),
        ("sm_100", "sm_103", True),
        ("sm_89", "sm_86", False),
        ("sm_80", "sm_90", False),
    ],
)
def test_prebuilt_code_serves_only_machines_that_run_it(monkeypatch, built, machine, runs):
    monkeypatch.setattr(driver, "cuda_version", lambda: None)
    unit = Unit("any", "")
    path = plant((unit, Target(built)))
    assert find_prebuilt(unit, Target(machine)) == (path if runs else None)


def test_prebuilt_cubin_that_is_too_new_for_the_driver_is_passed_over(monkeypatch):
    monkeypatch.setattr(driver, "cuda_version", lambda: (12, 4))
    unit = Unit("any", "")
    plant((unit, Target("sm_86")), "cuda13-other")
    assert find_prebuilt(unit, Target("sm_86")) is None
    older = plant((unit, Target("sm_80")), "cuda12-other")
    assert find_prebuilt(unit, Target("sm_86")) == older


def test_the_exact_target_is_built_where_it_can_be(cuda, monkeypatch):
    lower, exact = (Kind(Target(arch), cuda.source) for arch in ("sm_80", "sm_86"))
    prebuilt = lower.path()
    with monkeypatch.context() as patch:
        remove_compilers(patch)
        assert exact.path() == prebuilt
    assert exact.path().parents[1].name == "sm_86"
    assert prebuilt.is_file()


def test_old_code_stays_until_the_cache_is_deleted(kind, source_folder, cache_folder):
    old = kind.path()
    set_answer(source_folder, 43)
    forget()
    assert kind.answer() == 43
    assert old.is_file()
    shutil.rmtree(cache_folder)
    assert kind.answer() == kind.answer("second") == 43


def test_library_that_cannot_be_loaded_is_a_build_error(cpu, monkeypatch):
    plant(cpu.job(), "other", b"made for another system")
    remove_compilers(monkeypatch)
    with pytest.raises(BuildError, match="cannot load"):
        cpu.answer()


def test_unusable_temporary_folder_is_a_build_error(cpu, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    with pytest.raises(BuildError, match="TMPDIR"):
        cpu.answer()


def test_device_without_kernels_is_a_build_error():
    with pytest.raises(BuildError, match="meta"):
        Target.of(torch.device("meta"))
