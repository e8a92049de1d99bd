"""Tiny sources that take the place of kernels/, so that a build lasts a fraction of a second."""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import torch

from vcollect._build import Target, Unit, load_cubin, load_library, loading, nvrtc_search, sources
from vcollect._build.nvrtc import Nvrtc

CPU = torch.device("cpu")
GXX = shutil.which("g++")

CPU_SOURCE = """
#include "cpu/answer.h"
extern "C" __attribute__((visibility("default"))) int answer() { return ANSWER; }
extern "C" int hidden() { return 0; }
"""
# A cubin cannot run without a GPU, so the answer is in the name of its kernel.
CUDA_SOURCE = """
#include "cuda/answer.cuh"
#define PASTE(a, b) a##b
#define NAMED(number) PASTE(answer_, number)
extern "C" __global__ void NAMED(ANSWER)(int* out) { *out = ANSWER; }
"""
# A block of 1024 threads, two to a multiprocessor, leaves each thread 32 registers for its 64 live values.
SPILLING_SOURCE = """
extern "C" __global__ void __launch_bounds__(1024, 2) cramped(volatile float* data) {
  __shared__ volatile float shared[16];
  float values[64];
  _Pragma("unroll") for (int i = 0; i < 64; ++i) values[i] = data[i];
  shared[threadIdx.x] = 0;
  _Pragma("unroll") for (int i = 0; i < 64; ++i) data[i] = values[63 - i];
}
"""


@dataclass(frozen=True)
class Kind:
    """CPU or CUDA units. Each gives the number that is defined in a header which it includes indirectly."""

    target: Target
    source: str

    def job(self, name: str = "first") -> tuple[Unit, Target]:
        return Unit(name, self.source), self.target

    def answer(self, name: str = "first") -> int:
        if self.target.is_cuda:
            return int(re.search(rb"answer_(\d+)", load_cubin(*self.job(name)))[1])
        return load_library(*self.job(name)).answer()

    def path(self, name: str = "first") -> Path:
        return loading.locate(*self.job(name))


ON_CPU = Kind(Target.of(CPU), CPU_SOURCE)
ON_CUDA = Kind(Target("sm_90"), CUDA_SOURCE)


def write_sources(folder: Path) -> None:
    for name in ("cpu/answer.h", "cuda/answer.cuh"):
        (folder / name).parent.mkdir(parents=True)
        (folder / name).write_text('#pragma once\n#include "number.h"\n')
    set_answer(folder, 42)


def set_answer(folder: Path, number: int) -> None:
    (folder / "number.h").write_text(f"#pragma once\n#define ANSWER {number}\n")


def write_program(path: Path, body: str) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def logged_compile(log: Path):
    """`Nvrtc.compile`, which also adds a line to a file, so that several processes can be counted."""
    compile_unit = Nvrtc.compile

    def compile_and_log(*arguments):
        with log.open("a") as file:
            file.write("\n")
        return compile_unit(*arguments)

    return compile_and_log


def start_python(script: str, kind: Kind, **options) -> subprocess.Popen:
    """Run a script in a new process that has the same stand-in sources, and `kind` defined."""
    prelude = f"""
import pathlib, sys
sys.path[:0] = {[str(Path(sources.__file__).parents[2]), str(Path(__file__).parent)]}
from stand_in import *
sources.source_folder = lambda: pathlib.Path({str(sources.source_folder())!r})
kind = {kind!r}
"""
    return subprocess.Popen([sys.executable, "-c", prelude + script], text=True, **options)


def fail_with(code: int):
    """Root ignores permission bits, so a read-only or full disk is imitated at the call that reports it."""

    def fail(*args, **kwargs):
        raise OSError(code, os.strerror(code))

    return fail


def remove_cxx(monkeypatch) -> None:
    monkeypatch.setenv("PATH", os.devnull)
    monkeypatch.delenv("CXX", raising=False)


def remove_compilers(monkeypatch) -> None:
    remove_cxx(monkeypatch)
    monkeypatch.setattr(nvrtc_search, "_candidates", list)
    nvrtc_search.find_nvrtc.cache_clear()
