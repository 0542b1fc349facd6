"""The bytes that a kernel moves, and its arithmetic.

A fusion computes only the entries that its result needs, so those are followed back from its root. Each entry
is taken to be read, or computed, once.
"""

import collections
import math
import re
from typing import NamedTuple

# These write into their first operand, from the operand at this position.
IN_PLACE = {"dynamic-update-slice": 1, "scatter": 2}
MOVES = {
    "bitcast", "bitcast-convert", "broadcast", "concatenate", "constant", "copy", "dynamic-slice", "gather",
    "get-tuple-element", "iota", "pad", "parameter", "reshape", "reverse", "slice", "transpose", "tuple",
    *IN_PLACE,
}  # fmt: skip
SPECIAL = {
    "atan2", "cbrt", "cosine", "divide", "erf", "exponential", "exponential-minus-one", "log", "log-plus-one",
    "logistic", "power", "rsqrt", "sine", "sqrt", "tan", "tanh",
}  # fmt: skip
# These read all of their operands for the whole of their result.
WHOLE = {"custom-call", "dot", "fusion", "reduce", "reduce-window", "scan", "sort", "tuple"}


class Work(NamedTuple):
    bytes: float
    operations: dict  # by whether they are in float64, and whether they are special functions


def work_of(name, computation, computations):
    """The work of an instruction that is launched."""
    instruction = computation[name]
    if instruction.opcode == "fusion":
        body = computations[instruction.callee("calls")]
    else:  # As a fusion of itself alone.
        body = {each: computation[each]._replace(opcode="parameter") for each in instruction.operands}
        body[name] = instruction
    *_, root = body
    results = body[root].operands if body[root].opcode == "tuple" else [root]
    needed, operations = collections.Counter(), collections.Counter()
    for result in results:
        needed[result] = _written(body[result], body)
    moved = sum(needed[result] * _itemsize(body[result]) for result in results)
    for name, each in reversed(body.items()):
        if not (entries := min(needed[name], each.size)):
            continue
        if each.opcode == "parameter":
            moved += entries * _itemsize(each)
            continue
        operands = [body[operand] for operand in each.operands]
        for position, operand in enumerate(each.operands):
            if each.opcode in WHOLE:
                needed[operand] += body[operand].size * entries / each.size
            elif position or each.opcode not in IN_PLACE or entries == each.size:
                needed[operand] += entries
        if each.opcode not in MOVES:
            is_double = any(part.shapes[0].dtype == "f64" for part in (each, *operands) if part.shapes)
            operations[is_double, each.opcode in SPECIAL] += entries * _per_entry(each, operands)
    return Work(moved, operations)


def _itemsize(instruction):
    """The bytes of an entry of each result. A library's second result is its workspace."""
    shapes = instruction.shapes[:1] if instruction.opcode == "custom-call" else instruction.shapes
    return sum(shape.itemsize for shape in shapes)


def _written(instruction, body):
    while instruction.opcode == "bitcast":
        instruction = body[instruction.operands[0]]
    if instruction.opcode in IN_PLACE:
        return body[instruction.operands[IN_PLACE[instruction.opcode]]].size
    return instruction.size


def routine_of(instruction):
    """What a call to a library does, or for any other instruction its opcode."""
    target = instruction.find(r'custom_call_target="(.*?)"').lower()
    kinds = {"dot": "gemm|matmul", "cholesky": "potrf|cholesky", "triangular-solve": "trsm|triangular"}
    kinds |= {"pallas": "mosaic", "top-k": "topk"}
    return next(
        (kind for kind, mark in kinds.items() if re.search(mark, target)), target or instruction.opcode
    )


def side_of(operands):
    """The order of the matrix that is factorised, or solved with."""
    return operands[0].shapes[0].dimensions[-1]


def _per_entry(instruction, operands):
    match routine_of(instruction):
        case "dot":
            axes = instruction.find(r'lhs_contracting_dim\w*"?[=:][{\[](.*?)[}\]]')
            sides = operands[0].shapes[0].dimensions
            return 2 * math.prod(sides[int(axis)] for axis in re.findall(r"\d+", axes))
        case "cholesky":
            return side_of(operands) / 3
        case "triangular-solve":
            return side_of(operands)
        case "reduce" | "reduce-window" | "top-k":
            return operands[0].size / instruction.size
        case "sort":
            return sort_stages(instruction) ** 2 / 4
    return 1


def sort_stages(instruction):
    """The merges of a bitonic sort."""
    length = instruction.shapes[0].dimensions[int(instruction.find(r"dimensions=\{(\d+)"))]
    return (length - 1).bit_length()
