"""A parser for the text of an HLO module."""

import math
import re
from typing import NamedTuple

_HEADER = re.compile(r"(ENTRY )?%([\w.\-]+) .*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%([\w.\-]+) = (.*?[\]})]) ([a-z][\w\-]*)\((.*?)\)(,.*)?$")
_SHAPE = re.compile(r"(\w+)\[([\d,]*)\]")
_NAME = re.compile(r"%([\w.\-]+)")


class Shape(NamedTuple):
    dtype: str
    dimensions: tuple[int, ...]

    @property
    def size(self):
        return math.prod(self.dimensions)

    @property
    def itemsize(self):
        bits = re.search(r"\d+", self.dtype)
        return int(bits[0]) / 8 if bits else 1

    @property
    def bytes(self):
        return self.size * self.itemsize


class Instruction(NamedTuple):
    opcode: str
    shapes: list[Shape]  # a tuple has several
    operands: list[str]
    attributes: str

    @property
    def size(self):
        return self.shapes[0].size if self.shapes else 0

    def find(self, pattern):
        """The first group of a pattern in the attributes, or ""."""
        found = re.search(pattern, self.attributes)
        return found[1] if found else ""

    def callee(self, key):
        return self.find(rf"\b{key}=%([\w.\-]+)")

    @property
    def branches(self):
        """A conditional's computations, in JAX's order."""
        listed = _NAME.findall(self.find(r"branch_computations=\{(.*?)\}"))
        return listed or [self.callee("false_computation"), self.callee("true_computation")]

    @property
    def op_name(self):
        return self.find(r'op_name="(.*?)"')


def parse(text):
    """The entry's name, and each computation's instructions by name, with operands before their users."""
    entry, computations, current = None, {}, None
    for line in text.splitlines():
        if header := _HEADER.match(line):
            current = computations[header[2]] = {}
            entry = header[2] if header[1] else entry
        elif current is not None and (found := _INSTRUCTION.match(line)):
            name, result, opcode, operands, attributes = found.groups("")
            shapes = [
                Shape(dtype, tuple(int(side) for side in sides.split(",") if side))
                for dtype, sides in _SHAPE.findall(result)
            ]
            current[name] = Instruction(opcode, shapes, _NAME.findall(operands), attributes)
    return entry, computations
