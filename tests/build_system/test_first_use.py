"""What a first call builds, and when a later one builds again."""

import ctypes
import shutil
import subprocess
import tempfile

import pytest
import torch
from stand_in import CPU, GXX, REQUEST, forget, remove_compilers, require_nvcc

from vcollect._backend import build
from vcollect._backend.target import Target


def test_first_call_silently_builds_only_what_it_uses(cache_folder, capfd):
    library = build.load("kl_div", (torch.bfloat16, torch.float16), CPU)
    library.defines.restype = ctypes.c_char_p
    assert library.defines() == b"kl_div bf16 f16"
    assert type(library) is ctypes.CDLL
    assert not hasattr(library, "hidden")
    assert len(list(cache_folder.rglob("*.so"))) == 1
    assert capfd.readouterr() == ("", "")


def test_load_is_memoised():
    assert build.load(*REQUEST) is build.load(*REQUEST)


def test_warm_start_runs_no_process(monkeypatch):
    build.library_path(*REQUEST)
    forget()
    monkeypatch.setattr(subprocess, "Popen", lambda command, **_: pytest.fail(f"ran {command}"))
    assert build.load(*REQUEST).answer() == 42


def test_edited_header_builds_again(source_folder):
    assert build.load(*REQUEST).answer() == 42
    (source_folder / "answer.h").write_text("#define ANSWER 43\n")
    forget()
    assert build.load(*REQUEST).answer() == 43


def test_a_process_keeps_the_sources_it_started_with(source_folder):
    build.load(*REQUEST)
    (source_folder / "answer.h").write_text("#define ANSWER 43\n")
    assert build.load("logsumexp", (torch.float16,), CPU).answer() == 42


def test_another_compiler_or_flag_builds_again(compilations, monkeypatch):
    paths = {build.library_path(*REQUEST)}
    for command in (GXX, f"{GXX} -g"):
        monkeypatch.setenv("CXX", command)
        paths.add(build.library_path(*REQUEST))
    assert len(paths) == 3


def test_compile_error_shows_the_compilers_message_and_caches_nothing(source_folder, cache_folder):
    (source_folder / "answer.h").write_text("#error no answer today\n")
    with pytest.raises(build.BuildError, match=r"(?s)did not compile.*no answer today") as caught:
        build.load(*REQUEST)
    assert not isinstance(caught.value, build.MissingToolError)
    assert not list(cache_folder.rglob("*.so"))


def test_missing_compiler_says_what_to_install(monkeypatch):
    remove_compilers(monkeypatch)
    with pytest.raises(build.MissingToolError, match=r"install g\+\+"):
        build.load(*REQUEST)


def test_prebuilt_library_loads_without_a_compiler(monkeypatch):
    build.library_path(*REQUEST)
    remove_compilers(monkeypatch)
    assert build.load(*REQUEST).answer() == 42


def test_prebuilt_library_of_other_sources_is_not_used(monkeypatch, source_folder):
    build.library_path(*REQUEST)
    remove_compilers(monkeypatch)
    (source_folder / "answer.h").write_text("#define ANSWER 43\n")
    forget()
    with pytest.raises(build.MissingToolError):
        build.load(*REQUEST)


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
def test_prebuilt_library_serves_only_machines_that_run_it(built, machine, runs):
    slot = build.Library(*REQUEST[:2], Target(built)).slot
    with slot.lock():
        path = slot.store("compiler", b"code")
    assert build.Library(*REQUEST[:2], Target(machine)).find_prebuilt() == (path if runs else None)


def test_the_exact_target_is_built_where_it_can_be(monkeypatch):
    monkeypatch.setattr(Target, "compatible", lambda target: [target, Target("lower")])
    lower = build.Library(*REQUEST[:2], Target("lower"))
    prebuilt = build.build_missing([lower])[lower]
    with monkeypatch.context() as patch:
        remove_compilers(patch)
        assert build.library_path(*REQUEST) == prebuilt
    assert build.library_path(*REQUEST).parent.name.startswith(Target.of(CPU).arch)
    assert prebuilt.is_file()


def test_old_libraries_stay_until_the_cache_is_deleted(source_folder, cache_folder):
    old = build.library_path(*REQUEST)
    (source_folder / "answer.h").write_text("#define ANSWER 43\n")
    forget()
    running = build.load(*REQUEST)
    assert old.is_file()
    shutil.rmtree(cache_folder)
    assert running.answer() == 43
    assert build.load("logsumexp", (torch.float16,), CPU).answer() == 43


def test_library_that_cannot_be_loaded_is_a_build_error(monkeypatch):
    slot = build.Library(*REQUEST[:2], Target.of(CPU)).slot
    with slot.lock():
        slot.store("compiler", b"made for another system")
    remove_compilers(monkeypatch)
    with pytest.raises(build.BuildError, match="cannot load"):
        build.load(*REQUEST)


def test_unusable_temporary_folder_is_a_build_error(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    with pytest.raises(build.BuildError, match="TMPDIR"):
        build.load(*REQUEST)


def test_device_without_kernels_is_a_build_error():
    with pytest.raises(build.BuildError, match="meta"):
        build.load("logsumexp", (torch.float32,), torch.device("meta"))


def test_cuda_library_builds_and_loads_without_a_gpu(monkeypatch, tmp_path):
    require_nvcc(Target("sm_90"))
    (scratch := tmp_path / "the scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    monkeypatch.setattr(tempfile, "tempdir", None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    library = build.load("logsumexp", (torch.float32,), torch.device("cuda"))
    assert library.answer() == 42
    assert type(library) is ctypes.PyDLL
    assert not list(scratch.iterdir())
