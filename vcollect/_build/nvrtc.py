"""Compiles CUDA units with NVRTC, NVIDIA's compiler in a shared library, through ctypes."""

import ctypes
import os
from collections.abc import Callable, Sequence
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import NamedTuple

from .errors import BuildError, MissingToolError
from .sources import Unit, included_files
from .target import Target

_BUILTIN_OPERATION_FAILURE = 7  # an nvrtcResult
_LOG_LINES = 40


class Compiled(NamedTuple):
    cubin: bytes
    log: str


class Nvrtc:
    """One loaded copy of NVRTC. Several threads may compile with it at once."""

    def __init__(self, file: str) -> None:
        """Load `file`, a path or a name for the system's loader. Raises OSError if that fails."""
        self._library = ctypes.CDLL(file)
        self._library.nvrtcGetErrorString.restype = c_char_p
        self.path = _file_of(self._library.nvrtcVersion)

        major, minor = c_int(), c_int()
        self._call("nvrtcVersion", byref(major), byref(minor))
        self.version = (major.value, minor.value)
        self.release = f"{major.value}.{minor.value}"
        # NVRTC does not report its patch level, so the file's size stands in for it. The path is left out, so
        # that environments with the same NVRTC share their cubins.
        self.fingerprint = f"{self.release} {self.path.stat().st_size}"

        count = c_int()
        self._call("nvrtcGetNumSupportedArchs", byref(count))
        numbers = (c_int * count.value)()
        self._call("nvrtcGetSupportedArchs", numbers)
        self.targets = [Target(f"sm_{number}") for number in sorted(numbers)]

        # NVRTC opens this library by its bare name, which the loader does not look for in a wheel's folder.
        # It does find a library of that name that is loaded already.
        self._builtins = self.path.with_name(f"libnvrtc-builtins.so.{self.release}")
        if self._builtins.is_file():
            ctypes.CDLL(str(self._builtins))

    def compile(self, unit: Unit, target: Target, extra_flags: Sequence[str] = ()) -> Compiled:
        """Compile to machine code. Unlike PTX, that also loads on older drivers of the same major version."""
        own = Target(f"{target.arch}a") if unit.is_arch_specific else target
        flags = [*own.flags, *extra_flags]
        if self.version >= (12, 9):
            # NVRTC's own cache would start CUDA in this process, after which a forked child could not use it.
            flags.append("-no-cache")
        headers = included_files(unit)
        program = c_void_p()
        self._call(
            "nvrtcCreateProgram",
            byref(program),
            unit.source.encode(),
            f"{unit.name}.cu".encode(),
            len(headers),
            _string_array(list(headers.values())),
            _string_array(list(headers)),
        )
        try:
            result = self._library.nvrtcCompileProgram(program, len(flags), _string_array(flags))
            log = self._read(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
            if result == _BUILTIN_OPERATION_FAILURE:
                raise MissingToolError(f"{self.path} cannot load {self._builtins.name}: reinstall NVRTC")
            if result:
                excerpt = "\n".join(log.splitlines()[:_LOG_LINES]) or self._error_name(result)
                raise BuildError(
                    f"{unit.name} did not compile for {target.arch} with NVRTC {self.release}:\n{excerpt}"
                )
            return Compiled(self._read(program, "CUBIN"), log)
        finally:
            self._library.nvrtcDestroyProgram(byref(program))

    def _read(self, program: c_void_p, output: str) -> bytes:
        size = c_size_t()
        self._call(f"nvrtcGet{output}Size", program, byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        self._call(f"nvrtcGet{output}", program, buffer)
        return buffer.raw

    def _call(self, function: str, *arguments: object) -> None:
        if result := getattr(self._library, function)(*arguments):
            raise BuildError(f"{function} of {self.path} failed with {self._error_name(result)}")

    def _error_name(self, result: int) -> str:
        return self._library.nvrtcGetErrorString(result).decode()


def _string_array(strings: Sequence[str]) -> "ctypes.Array[c_char_p]":
    return (c_char_p * len(strings))(*(string.encode() for string in strings))


def _file_of(function: Callable[..., object]) -> Path:
    """The shared library that holds a C function."""
    info = (c_char_p * 4)()  # a Dl_info: four pointers, of which the first is the file's name
    ctypes.CDLL(None).dladdr(function, info)
    return Path(os.fsdecode(info[0] or b"")).resolve()
