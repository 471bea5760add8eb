"""Parses PTX text into a list of instructions."""

import re
from typing import NamedTuple, TypeAlias


class Address(NamedTuple):
    base: str
    offset: int
    coordinates: tuple[str, ...] = ()  # of a box, if the address is that of a tensor map


Vector: TypeAlias = tuple[str, ...]  # the registers or literals of a list in braces
Operand: TypeAlias = str | Vector | Address  # a string is a name or a literal


class Instruction(NamedTuple):
    text: str
    guard: str | None  # a predicate register, with a leading "!" if it is negated
    name: str
    modifiers: tuple[str, ...]  # the opcode's suffixes that are not types
    types: tuple[str, ...]  # the opcode's type suffixes, in order
    operands: tuple[Operand, ...]


class Program(NamedTuple):
    parameters: dict[str, int]  # their sizes in bytes, by name
    instructions: list[Instruction]
    labels: dict[str, int]  # the index of the instruction that follows each label
    register_types: dict[str, str]  # by name, or by a prefix such as "%r" for `%r<4>`
    shared_variables: dict[str, int]  # their addresses
    shared_bytes: int
    most_threads: int


_TYPE = re.compile(r"pred|[bsu](8|16|32|64)|(f16|bf16|f32)(x2)?|f64|tf32")
_STATEMENT = re.compile(r"(?:@(!?%?\w+)\s+)?([a-z][\w.:]*)\s*(.*)", re.S)
_PARAMETER = re.compile(r"\.param [^,)]*?\.[bsuf](\d+)[^,)]* (\w+)(?:\[(\d+)\])?\s*[,)]")
_SHARED = re.compile(r"\.shared \.align (\d+) \.b8 (\w+)\[(\d+)\]")
_DYNAMIC_SHARED = re.compile(r"\.extern \.shared \.align (\d+) \.b8 (\w+)\[\]")
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|[^\s,]+")


def parse(ptx: str) -> Program:
    """Parse a PTX module that holds exactly one kernel."""
    text = re.sub(r"//.*|^\s*\.(loc|file)\s.*", "", ptx, flags=re.M).partition(".section")[0]
    head, _, body = text.partition(".entry")[2].partition("{")
    parameters = {
        name: int(bits) // 8 * int(count or 1) for bits, name, count in _PARAMETER.findall(head)
    }
    variables, shared_bytes = {}, 0
    for alignment, name, size in _SHARED.findall(text):
        variables[name] = shared_bytes + -shared_bytes % int(alignment)
        shared_bytes = variables[name] + int(size)
    for alignment, name in _DYNAMIC_SHARED.findall(text):
        variables[name] = shared_bytes = shared_bytes + -shared_bytes % int(alignment)
    most_threads = int(bound[1]) if (bound := re.search(r"\.maxntid (\d+)", head)) else 1024
    program = Program(parameters, [], {}, {}, variables, shared_bytes, most_threads)
    for statement in body.split(";"):
        # Braces before a statement open or close the scope of inline assembly.
        while (found := re.match(r"[\s{}]*(?:([\w$]+):(?!:))?", statement)) and (start := found[0]):
            if start.endswith(":"):
                program.labels[start.strip("{}: \t\n")] = len(program.instructions)
            statement = statement[len(start) :]
        if declared := re.match(r"\.reg\s*\.(\w+)\s+(.*)", statement):
            for name in re.findall(r"%?[A-Za-z_]\w*", declared[2]):
                program.register_types[name] = declared[1]
        elif statement and not statement.startswith((".pragma", ".shared")):
            program.instructions.append(_instruction(" ".join(statement.split())))
    return program


def _instruction(text: str) -> Instruction:
    parts = _STATEMENT.fullmatch(text)
    if parts is None:
        return Instruction(text, None, text.split()[0], (), (), ())  # running it raises an error
    guard, opcode, operands = parts.groups()
    name, *dotted = opcode.replace("::cta", "").split(".")
    types = tuple(part for part in dotted if _TYPE.fullmatch(part))
    modifiers = tuple(part for part in dotted if part not in types)
    operands = tuple(map(_operand, _OPERAND.findall(operands)))
    return Instruction(text, guard, name, modifiers, types, operands)


def _operand(text: str) -> Operand:
    if text[0] == "{":
        return tuple(re.findall(r"[^\s,{}]+", text))
    if text[0] == "[":
        address, *coordinates = re.sub(r"[\s{}]", "", text[1:-1]).split(",")
        base, _, offset = address.partition("+")
        return Address(base, int(offset or "0", 0), tuple(coordinates))
    return text
