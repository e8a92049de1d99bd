"""Reads the structs that Python fills in from the kernels' own headers, so that each is declared once.

Such a struct holds only data, as kernels/job.h describes. `assertions` makes the compiler confirm each
offset that is worked out here.
"""

import functools
import re
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from vcollect._build import BuildError, Unit, included_files

_CODES = {"bool": "?", "int": "i", "unsigned": "I", "int64_t": "q", "float": "f"}
MEMBER_ALIGNMENT = 8
"""Of the structs that make up a kernel's argument."""
_POINTER = "Q"
_DECLARATION = re.compile(r"(?:const )?(?P<type>Optional<.*>|\w+\*?) (?P<names>.+)")
_NAME = re.compile(r"(\w+)(?:\[(\w+)\])?")


class Field(NamedTuple):
    name: str
    type: str
    offset: int
    size: int
    """In bytes, of one element."""
    length: int | None
    """The length of an array."""
    code: str | None
    """How `struct` packs a number or an address."""
    nested: "Struct | None"


class Struct(NamedTuple):
    name: str
    fields: tuple[Field, ...]
    size: int
    alignment: int

    def pack(self, values: Any) -> bytes:
        """The bytes of a NamedTuple with the same field names. Arrays are filled up with zeros."""
        packed = bytearray(self.size)
        for field in self.fields:
            value = getattr(values, field.name)
            for index, item in enumerate([value] if field.length is None else value):
                assert index < (field.length or 1)
                data = field.nested.pack(item) if field.nested else struct.pack(f"={field.code}", item)
                start = field.offset + index * field.size
                packed[start : start + field.size] = data
        return bytes(packed)

    def flat_packer(self) -> Callable[..., bytes]:
        """A faster `pack`, for a struct with no arrays. It takes the fields in order, nested ones in line."""
        return struct.Struct("=" + format_of_slots(list(self._slots(0)), self.size)).pack

    def _slots(self, start: int) -> Iterator[tuple[int, str | None]]:
        for field in self.fields:
            offset = start + field.offset
            yield from field.nested._slots(offset) if field.nested else [(offset, field.code)]

    def assertions(self) -> Iterator[str]:
        """C++ that compiles only if this struct, and those in it, lie as they do here."""
        if self.fields:
            offsets = [f"offsetof({self.name}, {field.name}) == {field.offset}" for field in self.fields]
            yield f"static_assert({' && '.join([f'sizeof({self.name}) == {self.size}', *offsets])});"
        for field in self.fields:
            if field.nested:
                yield from field.nested.assertions()


@functools.cache
def read(header: str, name: str) -> Struct:
    """The struct `name`, from a file of kernels/ or from those that it includes."""
    found = re.search(rf"^struct {name} \{{(.*?)\}};", _code(header), re.MULTILINE | re.DOTALL)
    assert found, f"{header} declares no struct {name}"
    fields: list[Field] = []
    end, widest = 0, 1
    # A member function has parentheses, and comes after the data.
    for statement in found[1].partition("(")[0].split(";")[:-1]:
        declaration = _DECLARATION.fullmatch(" ".join(statement.split()))
        assert declaration, f"{name} has the member {statement.strip()!r}, which is no plain data"
        type_name = declaration["type"]
        code = _POINTER if type_name[-1] in "*>" else _CODES.get(type_name)
        nested = None if code else read(header, type_name)
        size = nested.size if nested else struct.calcsize(f"={code}")
        alignment = nested.alignment if nested else size
        for field, bound in _NAME.findall(declaration["names"]):
            length = constant(header, bound) if bound else None
            fields.append(Field(field, type_name, round_up(end, alignment), size, length, code, nested))
            end, widest = fields[-1].offset + size * (length or 1), max(widest, alignment)
    return Struct(name, tuple(fields), round_up(max(end, 1), widest), widest)


@functools.cache
def constant(header: str, name: str) -> int:
    """The value of a `constexpr int`."""
    found = re.search(rf"^constexpr int {name} = (\d+);", _code(header), re.MULTILINE)
    assert found, f"{header} declares no constant {name}"
    return int(found[1])


def format_of_slots(slots: Sequence[tuple[int, str | None]], size: int) -> str:
    """A `struct` format that has values at these ascending offsets, and zeros everywhere else."""
    parts, end = [], 0
    for offset, code in slots:
        parts.append(f"{offset - end}x{code}")
        end = offset + struct.calcsize(f"={code}")
    return "".join(parts) + f"{round_up(size, MEMBER_ALIGNMENT) - end}x"


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


@functools.cache
def _code(header: str) -> str:
    """A file and those that it includes, without their comments."""
    files = included_files(Unit("declarations", f'#include "{header}"'))
    if header not in files:
        raise BuildError(f"the kernel source {header} is missing: reinstall vcollect")
    return re.sub(r"//.*", "", "\n".join(files.values()))
