"""Reads a compiled kernel's machine code: its registers, and what its main loops hold."""

import collections
import re
import subprocess
import tempfile
from typing import NamedTuple

import triton

from tools.gpusim.driver import Launch


class Loop(NamedTuple):
    """Counts for one warp and one iteration."""

    instructions: int
    edge: int  # how many of them mask an edge tile, and are skipped by a branch on other tiles
    matrix: int  # tensor-core instructions
    spills: int  # loads and stores of local memory
    barriers: int
    pipelined_loads: int  # asynchronous 128-bit copies to shared memory, or TMA
    other_loads: int  # from global memory


class Report(NamedTuple):
    registers: int
    shared_memory: int
    spilled_bytes: int  # per thread; they matter only if a loop touches them
    loops: list[Loop]


class WarpgroupLoop(NamedTuple):
    loop: Loop
    commits: int  # of wgmma; serialised code commits each one alone
    exposed_exponentials: int  # those that run while no wgmma is under way


class _Instruction(NamedTuple):
    place: int
    name: str
    target: int | None  # where it jumps to, if it is a branch
    operands: str = ""


_NVIDIA = {
    "matrix": r"HMMA|HGMMA|UTC\w*MMA",
    "spills": r"LDL|STL",
    "barriers": r"BAR\.",
    "pipelined_loads": r"LDGSTS.*\.128|UTMALDG",
    "other_loads": r"LDG\.|LDGSTS(?!.*\.128)",
    "exponential": r"MUFU\.EX2",
}
_AMD = {
    "matrix": r"v_mfma|v_wmma",
    "spills": r"scratch_",
    "barriers": r"s_barrier(?!_wait)",
    "pipelined_loads": r"(global|buffer)_load_lds",
    "other_loads": r"(global|buffer)_load(?!_lds)",
    "exponential": r"v_exp_f32",
}


def inspect_launch(launch: Launch) -> Report:
    metadata = launch.metadata
    if metadata.target.backend == "cuda":
        return inspect_cubin(launch.binary)._replace(shared_memory=metadata.shared)
    text, fields = launch.assembly, ("vgpr_count", "private_segment_fixed_size")
    registers, spilled = (_number(rf"\.{x}:\s+(\d+)", text) for x in fields)
    return Report(registers, metadata.shared, spilled, _main_loops(_amdgcn(text), _AMD))


def inspect_cubin(binary: bytes) -> Report:
    usage = _cuobjdump(binary, "-res-usage")
    registers, shared, spilled = (_number(rf"{x}:(\d+)", usage) for x in ("REG", "SHARED", "STACK"))
    return Report(
        registers, shared, spilled, _main_loops(_sass(_cuobjdump(binary, "-sass")), _NVIDIA)
    )


def inspect_warpgroup_loop(binary: bytes) -> WarpgroupLoop:
    """The innermost loop with wgmma and exponentials. The loop over items lies around it."""
    code = _sass(_cuobjdump(binary, "-sass"))
    jumps = [x for x in code if x.target is not None and x.target < x.place]
    bodies = ([x for x in code if (jump.target or 0) <= x.place <= jump.place] for jump in jumps)
    body = min((x for x in bodies if _has(x, "HGMMA") and _has(x, "MUFU.EX2")), key=len)
    commits = running = exposed = 0
    for x in body:
        if x.name.startswith("HGMMA") and "gsb0" in x.operands:
            commits, running = commits + 1, running + 1
        elif x.name.startswith("WARPGROUP.DEPBAR"):
            running = min(running, int(x.operands.rpartition(",")[2], 16))
        elif x.name.startswith("MUFU.EX2"):
            exposed += not running
    return WarpgroupLoop(_counted(body, _NVIDIA), commits, exposed)


def loop_cells(loop: Loop | None) -> list[str]:
    """Format a loop as four columns of a table.

    They are its spills, its instructions without those that mask an edge tile, its tensor-core
    instructions, and the ratio of the second column to the third.
    """
    if loop is None:
        return ["-"] * 4
    inner = loop.instructions - loop.edge
    ratio = f"{inner / loop.matrix:.1f}" if loop.matrix else "-"
    return [str(loop.spills), str(inner), str(loop.matrix), ratio]


def _number(pattern: str, text: str) -> int:
    found = re.search(pattern, text)
    assert found is not None, pattern
    return int(found[1])


def _cuobjdump(binary: bytes, flag: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, flag, file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def _sass(text: str) -> list[_Instruction]:
    code = []
    for place, guard, name, operands in re.findall(
        r"/\*([0-9a-f]{4,})\*/\s+(@!?\w+\s+)?([A-Z][\w.]*)([^;]*);", text
    ):
        target = re.search(r"0x([0-9a-f]+)", operands) if name.startswith("BRA") else None
        if guard.strip() != "@!PT":  # an instruction with this guard never runs
            code.append(
                _Instruction(int(place, 16), name, int(target[1], 16) if target else None, operands)
            )
    return code


def _amdgcn(text: str) -> list[_Instruction]:
    lines = [line.partition(";")[0].split() for line in text.splitlines()]
    labels = {words[0][:-1]: i for i, words in enumerate(lines) if words and words[0][-1] == ":"}
    return [
        _Instruction(i, words[0], labels[words[1]] if re.match("s_c?branch", words[0]) else None)
        for i, words in enumerate(lines)
        if words and re.match(r"(s|v|ds|global|buffer|scratch|flat)_", words[0])
    ]


def _main_loops(code: list[_Instruction], kinds: dict[str, str]) -> list[Loop]:
    """Find the loops that compute an exponential. Overlapping backward branches form one loop."""
    last = next(
        (x.place for x in reversed(code) if re.match(r"STG|(global|buffer)_store", x.name)), 0
    )
    spans: list[list[int]] = []
    # A backward branch after the last store only retries a wait, so it is not a main loop.
    backward = [
        (x.target, x.place) for x in code if x.target is not None and x.target < x.place < last
    ]
    # Nor is a forest's loop over the links, which lies around one.
    exponentials = [x.place for x in code if re.match(kinds["exponential"], x.name)]
    main = [(a, b) for a, b in backward if any(a <= place <= b for place in exponentials)]
    backward = [(a, b) for a, b in backward if not any(a < c and d < b for c, d in main)]
    for start, stop in sorted(backward):
        if spans and start <= spans[-1][1]:
            spans[-1][1] = max(stop, spans[-1][1])
        else:
            spans.append([start, stop])

    bodies = ([x for x in code if start <= x.place <= stop] for start, stop in spans)
    return [_counted(body, kinds) for body in bodies if _has(body, kinds["exponential"])]


def _has(code: list[_Instruction], pattern: str) -> bool:
    return any(re.match(pattern, x.name) for x in code)


def _counted(body: list[_Instruction], kinds: dict[str, str]) -> Loop:
    counts = collections.Counter(
        kind for x in body for kind, pattern in kinds.items() if re.match(pattern, x.name)
    )
    edge = set()
    for jump in body:
        if jump.target is None or not jump.place < jump.target <= body[-1].place:
            continue
        skipped = [x for x in body if jump.place < x.place < jump.target]
        if not _has(skipped, "|".join(kinds.values())):
            edge.update(skipped)
    return Loop(len(body), len(edge), *(counts[kind] for kind in Loop._fields[2:]))
