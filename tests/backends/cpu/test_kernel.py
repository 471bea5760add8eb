"""What only the C++ kernel has: instruction sets, many threads and its own conversions."""

import pytest
import torch

import varattn
from tests.accuracy import check
from tests.backends.test_clamping import run_with_bad_boundaries
from tests.backends.test_promises import ROWS, by_token, same_bits
from tests.cases import CASES, CAUSAL, random_case, random_forest
from tests.problem import Case, boundaries, draw, solve
from tests.targets import Target
from varattn.backends import cpu

CPU = Target("cpu")


@pytest.fixture(params=["avx512_bf16", "avx512", "avx2", "portable", "portable_bf16"])
def instruction_set(request, monkeypatch):
    if request.param not in cpu._extension().instruction_sets():
        pytest.skip(f"this processor has no {request.param}")
    monkeypatch.setattr(cpu, "instruction_set", lambda: request.param)


@pytest.mark.usefixtures("instruction_set")
class TestEachInstructionSet:
    def test_table(self):
        for case in CASES.values():
            check(draw(case), CPU)

    def test_bad_boundaries_touch_nothing_outside(self, threads):
        """A plan refuses them first. `make test-sanitized` also sees the scratch space."""
        attended = 0
        for seed in range(200):
            threads(seed % 3 + 1)
            attended += bool(run_with_bad_boundaries(seed, backend="cpu").out.any())
        assert attended > 50  # so the boundaries did not all clamp to nothing

    def test_nan_in_an_odd_neighbour_changes_no_bit(self, threads):
        """One thread takes them all, so its scratch space still holds the longer one's rows."""
        threads(1)
        for options in (CAUSAL, {"window_size": (8, 3)}):
            problem = draw(Case([150, 101], None, (3, 1), 33, 7, torch.bfloat16, options=options))
            before = solve(problem, CPU)
            for name in ROWS:
                getattr(problem, name)[:150] = torch.nan
            after = solve(problem, CPU)
            assert same_bits(*(by_token(x, slice(150, None)) for x in (before, after)))

    def test_random(self, threads):
        for seed in range(100, 250):
            threads(seed % 3 + 1)
            check(draw((random_case if seed % 5 else random_forest)(seed), seed), CPU)

    @pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
    def test_every_16_bit_value_converts_and_rounds_as_torch_does(self, dtype):
        """With two equal scores, the output is the mean of two values, rounded once."""
        every = torch.arange(2**16, dtype=torch.int32).to(torch.int16).view(dtype).view(-1, 1, 256)
        for other in (every, every.roll(1, dims=2), every.roll(3, dims=0)):
            v = torch.stack([every, other], dim=1).flatten(0, 1)
            q = torch.zeros(len(v), 1, 1, dtype=dtype)
            out = varattn.varlen_attention(q, q, v, boundaries([2] * len(every)), backend="cpu")
            want = ((every.float() + other.float()) / 2).to(dtype)
            tiny = torch.finfo(torch.float32).tiny  # float32's denormals are flushed to zero
            torch.testing.assert_close(out[::2], want, rtol=0, atol=tiny, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_only_bfloat16_is_multiplied_in_pairs(dtype, monkeypatch):
    problem, results = draw(Case([70], dtype=dtype)), []
    for name in ("portable", "portable_bf16"):
        monkeypatch.setattr(cpu, "instruction_set", lambda name=name: name)
        results.append(solve(problem, CPU))
    for name in ("out", "dq", "dk", "dv"):
        assert torch.equal(*(x[name] for x in results)) == (dtype == torch.float16)


@pytest.mark.parametrize(("tensor", "words"), [("out", "a store left"), ("k", "a load left")])
def test_control_a_kernel_that_strays_is_caught(monkeypatch, tensor, words):
    def run_off_the_end(params, backward, run=cpu._run):
        getattr(params, tensor).data += 2 * 64 * 16
        run(params, backward)

    monkeypatch.setattr(cpu, "_run", run_off_the_end)
    with pytest.raises(AssertionError, match=words):
        [run_with_bad_boundaries(seed, backend="cpu") for seed in range(0, 80, 4)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("options", [CAUSAL, {}, {"window_size": (130, 7)}], ids=str)
def test_many_threads_share_one_key_head(threads, dtype, options):
    threads(64)
    problem = draw(Case([900, 300], [700, 650], (3, 1), dtype=dtype, options=options))
    first = check(problem, CPU)
    assert all(torch.equal(x, first[name]) for name, x in check(problem, CPU).items())
