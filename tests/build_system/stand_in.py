"""Tiny sources that take the place of kernels/, so that a build lasts a fraction of a second."""

import os
import shutil
from pathlib import Path

import pytest
import torch

from vcollect._backend import build, selection, toolchain
from vcollect._backend.target import Target

CPU = torch.device("cpu")
REQUEST = ("logsumexp", (torch.float32,), CPU)
GXX = shutil.which("g++")

SOURCE = """
#include "answer.h"
#define TEXT_(x) #x
#define TEXT(x) TEXT_(x)
#define EXPORT extern "C" __attribute__((visibility("default")))
EXPORT int answer() { return ANSWER; }
EXPORT const char* defines() { return TEXT(VC_KERNEL) " " TEXT(VC_TYPE0) " " TEXT(VC_TYPE1); }
extern "C" int hidden() { return 0; }
#ifdef __CUDACC__
__global__ void nothing() {}
EXPORT void launch() { nothing<<<1, 1>>>(); }
#endif
"""


def write_sources(folder: Path) -> None:
    for name in ("cpu/entry.cpp", "cuda/entry.cu"):
        (folder / name).parent.mkdir(parents=True)
        (folder / name).write_text(SOURCE)
    (folder / "answer.h").write_text("#define ANSWER 42\n")


def write_program(path: Path, body: str) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def forget() -> None:
    """Drop what this process remembers, as if it had just started."""
    for memoised in (build.sources, build._sources_digest, build._load, selection.library):
        memoised.cache_clear()
    build.cache_problem = None


def fail_with(code: int):
    """Root ignores permission bits, so a read-only or full disk is imitated at the call that reports it."""

    def fail(*args, **kwargs):
        raise OSError(code, os.strerror(code))

    return fail


def remove_compilers(monkeypatch) -> None:
    monkeypatch.setenv("PATH", os.devnull)
    monkeypatch.delenv("CXX", raising=False)


def require_nvcc(target: Target) -> None:
    try:
        toolchain.find_compiler(target)
    except build.MissingToolError as error:
        pytest.skip(str(error))
