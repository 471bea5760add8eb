"""The emulator on a few lines of PTX: its counts, its branches, and the faults it must catch."""

import collections

import pytest
import torch

from tools.gpusim.memory import Bounds
from tools.gpusim.ptx import EmulationError, run_grid


def run_ptx(body, warps=1, blocks=1):
    """%r0 is the thread and %rd1 its element of `data`, which receives %r1 at the end."""
    data, counts = torch.arange(32 * warps, dtype=torch.int32), collections.Counter()
    ptx = f""".entry test(.param .u64 data) {{
        .reg .b32 %r<4>; .reg .b64 %rd<2>; .reg .pred %p<1>;
        ld.param.u64 %rd0, [data]; mov.u32 %r0, %tid.x; mad.wide.u32 %rd1, %r0, 4, %rd0;
        {body}
        st.global.b32 [%rd1], %r1; ret; }}"""
    run_grid(
        ptx,
        (blocks, 1, 1),
        32 * warps,
        4096,
        [data.data_ptr().to_bytes(8, "little")],
        Bounds([data]),
        counts,
    )
    return data.tolist(), counts


COPY = "shl.b32 %r2, %r0, 2; cp.async.ca.shared.global [%r2], [%rd1], 4; cp.async.commit_group;"


@pytest.mark.parametrize(
    ("body", "want"),
    [
        ("", [-1] * 32),
        ("ld.shared.b32 %r1, [8];", [-1] * 32),
        ("setp.lt.u32 %p0, %r0, 2; @%p0 mov.u32 %r1, 7;", [7, 7] + [-1] * 30),
        (f"{COPY} cp.async.wait_group 1; ld.shared.b32 %r1, [%r2];", [-1] * 32),
        (f"{COPY} cp.async.wait_group 0; ld.shared.b32 %r1, [%r2];", list(range(32))),
    ],
)
def test_what_was_never_written_is_poison(body, want):
    assert run_ptx(body)[0] == want


def test_a_floating_point_mad_adds():
    bits, _ = run_ptx("mad.rn.f32 %r1, 0f40000000, 0f40400000, 0f3F800000;")
    assert torch.tensor(bits, dtype=torch.int32).view(torch.float32).tolist() == [2 * 3 + 1] * 32


@pytest.mark.parametrize("body", ["ld.v2.b32 {%r1, %r2}, [%rd0];", "st.v2.b32 [%rd0], {%r0, %r0};"])
def test_a_generic_address_stops_it(body):
    with pytest.raises(EmulationError, match="unknown instruction"):
        run_ptx(body)


@pytest.mark.parametrize(("stride", "conflicts"), [(0, 0), (4, 0), (8, 1), (128, 31), (124, 0)])
def test_bank_conflicts(stride, conflicts):
    _, counts = run_ptx(f"mul.lo.u32 %r2, %r0, {stride}; ld.shared.b32 %r1, [%r2];")
    assert (counts["shared_accesses"], counts["bank_conflicts"]) == (1, conflicts)


@pytest.mark.parametrize(("stride", "conflicts"), [(16, 0), (128, 7), (144, 0)])
def test_ldmatrix_bank_conflicts(stride, conflicts):
    load = "ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r1}, [%r2];"
    assert run_ptx(f"mul.lo.u32 %r2, %r0, {stride}; {load}")[1]["bank_conflicts"] == conflicts


@pytest.mark.parametrize(
    ("body", "kind", "words"),
    [
        ("sin.approx.f32 %r1, %r0;", EmulationError, "unknown instruction.*sin.approx"),
        ("add.sat.s32 %r1, %r0, 1;", EmulationError, "unknown instruction.*add.sat"),
        ("cvt.rz.f16.f32 %r1, %r0;", EmulationError, "unknown instruction"),
        ("mov.u32 %r1, %clock;", EmulationError, "unknown register %clock"),
        ("ld.shared.b32 %r1, [4096];", IndexError, "out-of-bounds shared"),
        ("ld.shared.b32 %r1, [2];", EmulationError, "misaligned"),
        ("st.global.b32 [%rd1+4], %r0;", IndexError, "out-of-bounds store"),
    ],
)
def test_it_stops_rather_than_guess(body, kind, words):
    with pytest.raises(kind, match=words):
        run_ptx(body)


SHUFFLE = "shfl.sync.bfly.b32 %r1, %r1, 1, 31, -1;"
FIRST_WARP = "setp.lt.u32 %p0, %r0, 32;"


def test_each_thread_loops_its_own_number_of_times_and_then_the_warp_rejoins():
    body = f"""mov.u32 %r1, 0; mov.u32 %r2, 0;
        LOOP: setp.gt.u32 %p0, %r2, %r0; @%p0 bra DONE;
        add.u32 %r1, %r1, %r2; add.u32 %r2, %r2, 1; bra LOOP;
        DONE: {SHUFFLE}"""
    assert run_ptx(body, warps=2)[0] == [sum(range((i ^ 1) + 1)) for i in range(64)]


def test_a_shuffle_waits_for_lanes_that_are_further_down_the_code():
    body = f"""mov.u32 %r1, %r0; setp.eq.u32 %p0, %r0, 1; @%p0 bra ASIDE;
        BACK: {SHUFFLE} bra END;
        ASIDE: mov.u32 %r1, 99; bra BACK; END:"""
    assert run_ptx(body)[0][:4] == [99, 0, 3, 2]


def test_a_ballot():
    body = "setp.lt.u32 %p0, %r0, 35; vote.sync.ballot.b32 %r1, %p0, -1;"
    assert run_ptx(body, warps=2)[0] == [-1] * 32 + [7] * 32


def test_a_barrier_does_not_wait_for_a_warp_that_has_ended():
    body = f"{FIRST_WARP} @%p0 bra LEAVE; bar.sync 0; mov.u32 %r1, 7; bra END;"
    body += f"LEAVE: {SHUFFLE} ret; END:"
    assert run_ptx(body, warps=2)[0] == [*range(32), *[7] * 32]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (f"setp.lt.u32 %p0, %r0, 2; @%p0 bra END; {SHUFFLE} END:", "deadlock"),
        (f"{FIRST_WARP} @%p0 bra B; bar.sync 0; bra END; B: bar.sync 0; END:", "deadlock"),
        (f"setp.lt.u32 %p0, %r0, 2; @%p0 {SHUFFLE}", "diverge"),
    ],
)
def test_what_would_hang_a_gpu(body, words):
    with pytest.raises(EmulationError, match=words):
        run_ptx(body, warps=2)


WRITE, READ = "st.shared.b32 [%r2], %r0;", "ld.shared.b32 %r1, [%r3];"
START, WAIT = "cp.async.ca.shared.global [%r2], [%rd1], 4;", "cp.async.wait_all;"
BARRIER = "bar.sync 0;"


def between_warps(*steps, distance=32):
    """%r2 is a thread's own word of shared memory, and %r3 that of the thread `distance` away."""
    words = f"shl.b32 %r2, %r0, 2; xor.b32 %r3, %r2, {4 * distance};"
    return run_ptx(" ".join([words, *steps]), warps=2, blocks=2)[0]


@pytest.mark.parametrize(
    "steps",
    [
        (WRITE, READ),
        (READ, WRITE),
        (WRITE, "st.shared.b8 [%r3+3], %r0;"),
        ("st.shared.b32 [0], 7;",),
        (WRITE, "bar.warp.sync -1;", READ),
        (WRITE, BARRIER, READ, WRITE, BARRIER),
        (START, BARRIER, WAIT, READ),
        (READ, START, BARRIER, WAIT),
        (WRITE, "and.b32 %r3, %r3, 240; ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r1}, [%r3];"),
        # Only the second block's barrier is passed.
        (
            WRITE,
            "mov.u32 %r1, %ctaid.x; setp.eq.u32 %p0, %r1, 0; @%p0 bra ON;",
            BARRIER,
            "ON:",
            READ,
        ),
    ],
)
def test_a_race_is_reported(steps):
    with pytest.raises(EmulationError, match="shared-memory race"):
        between_warps(*steps)


@pytest.mark.parametrize(
    ("steps", "distance"),
    [
        ((WRITE, BARRIER, READ, BARRIER, WRITE), 32),
        ((START, WAIT, BARRIER, "ld.shared.b32 %r1, [0];", READ), 32),
        ((WRITE, "bar.warp.sync -1;", READ), 1),
    ],
)
def test_no_race(steps, distance):
    assert between_warps(*steps, distance=distance) == [i ^ distance for i in range(64)]
