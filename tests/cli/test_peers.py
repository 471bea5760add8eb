"""The peers that need a GPU, with the reference in place of their kernels, and the GPU's clock."""

import inspect
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.autograd.functional import vjp
from torch.utils._python_dispatch import TorchDispatchMode

from tests.problem import boundaries
from varattn import internals, reference
from varattn.cli.bench import measure, peers, report
from varattn.cli.bench.problem import Problem, Shape
from varattn.cli.bench.race import race

SHAPE = Shape(4, 2, 16, torch.float32, torch.device("cpu"))
LENGTHS = [130, 7]
MATH = torch.nn.attention.SDPBackend.MATH


def why_not(name, lengths=LENGTHS):
    return race(Problem(lengths, SHAPE), [name], 1e-9)[name].get("why_not")


def kernel(q, k, v, cu_q, cu_k, longest, causal):
    """As strict as flash-attn, which reads nothing past the longest length that it is told."""
    assert cu_q.dtype == cu_k.dtype == torch.int32
    used = cu_q.diff().clamp(max=longest)
    return reference.attention(q, k, v, cu_q, cu_seqlens_k=cu_k, seqused_q=used, causal=causal)


def version_2(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, p=0.0, causal=False):
    return kernel(q, k, v, cu_seqlens_q, cu_seqlens_k, min(max_seqlen_q, max_seqlen_k), causal)[0]


def version_4(q, k, v, qv=None, cu_seqlens_q=None, cu_seqlens_k=None, causal=False):
    return kernel(q, k, v, cu_seqlens_q, cu_seqlens_k, len(q), causal)


@pytest.mark.parametrize(
    ("name", "module", "function"),
    [
        ("flash-attn-2", "flash_attn", version_2),
        ("flash-attn-3", "flash_attn_interface", version_2),
        ("flash-attn-4", "flash_attn.cute", version_4),
    ],
)
def test_the_flash_attn_packages(monkeypatch, name, module, function):
    package = types.SimpleNamespace(flash_attn_varlen_func=function)
    monkeypatch.setitem(sys.modules, module, package)
    assert why_not(name) is None

    def not_causal(*arguments, **options):
        return function(*arguments, **options | {"causal": False})

    not_causal.__signature__ = inspect.signature(function)
    package.flash_attn_varlen_func = not_causal
    assert "its output is wrong" in why_not(name)  # the control


class TorchsKernels(TorchDispatchMode):
    """Answers for aten's GPU attention ops. Their schemas and their derivatives are torch's own."""

    def __init__(self, causal=True):
        super().__init__()
        self.honours_causal, self.seen = causal, []

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        if "_attention_" not in op.__name__:
            return op(*arguments, **(options or {}))
        schema = op._schema.arguments
        given = {x.name: x.default_value for x in schema}
        given |= dict(zip(given, arguments, strict=False)) | (options or {})
        self.seen.append((op.__name__.split(".")[0], given["key"].shape[-2]))
        assert not given["dropout_p"]
        assert given.get("compute_log_sumexp", True)  # or its backward has nothing to go on

        cu_q, cu_k = (given.get(f"cum_seq_{x}", given.get(f"cu_seqlens_{x}")) for x in "qk")
        longest = given.get("max_q", given.get("max_seqlen_q"))
        causal = given.get("is_causal", given.get("custom_mask_type") == 1) and self.honours_causal

        def attend(*inputs):
            packed = (x.flatten(0, -3) for x in inputs)
            return kernel(*packed, cu_q, cu_k, longest, causal)[0].view(inputs[0].shape)

        inputs = [given[name].detach() for name in ("query", "key", "value")]
        if "forward" in op.__name__:
            results = [attend(*inputs)]
        else:
            with ThreadPoolExecutor(1) as pool:  # on this thread, autograd is off below a mode
                results = list(pool.submit(vjp, attend, tuple(inputs), arguments[0]).result()[1])
        rest = op._schema.returns[len(results) :]
        return *results, *(torch.zeros(1) if str(x.type) == "Tensor" else longest for x in rest)


@pytest.mark.parametrize(
    ("name", "op", "key_heads"),
    [("cudnn", "cudnn", 2), ("cudnn-repeated", "cudnn", 4), ("sdpa-efficient", "efficient", 4)],
)
def test_torchs_kernels_for_packs(monkeypatch, name, op, key_heads):
    assert "torch has no kernel for it on the cpu" in why_not(name)
    monkeypatch.setattr(internals, "has_aten_kernel", lambda *_: True)
    with TorchsKernels() as kernels:
        assert why_not(name) is None
    assert set(kernels.seen) == {
        (f"_{op}_attention_{x}", key_heads) for x in ("forward", "backward")
    }
    with TorchsKernels(causal=False):
        assert "its output is wrong" in why_not(name)  # the control


def test_torchs_varlen_attention(monkeypatch):
    from torch.nn.attention import varlen

    signature = inspect.signature(varlen.varlen_attn)

    def stand_in(*arguments, **options):
        given = signature.bind(*arguments, **options).arguments
        assert given.get("enable_gqa", "enable_gqa" not in signature.parameters)
        q, k, v, cu_q, cu_k, *longest = list(given.values())[:7]
        return kernel(q, k, v, cu_q, cu_k, min(longest), given["window_size"] == (-1, 0))[0]

    stand_in.__signature__ = signature
    monkeypatch.setattr(varlen, "varlen_attn", stand_in)
    monkeypatch.setattr(internals, "has_aten_kernel", lambda *_: True)
    assert why_not("torch-varlen") is None


def test_cudnn_takes_equal_lengths_as_a_batch_and_no_pack_of_short_ones(monkeypatch):
    monkeypatch.setattr(internals, "has_aten_kernel", lambda *_: True)
    assert "over 128 tokens" in why_not("cudnn", [20, 7])
    assert "only for uneven lengths" in why_not("cudnn-repeated", [9, 9])
    assert "No viable backend" in why_not("cudnn", [9, 9])  # so it would not time another kernel
    monkeypatch.setattr(peers, "SDPBackend", types.SimpleNamespace(CUDNN_ATTENTION=MATH))
    assert why_not("cudnn", [9, 9]) is None


class Timeline:
    """A made-up host and GPU, in seconds. The GPU runs what the host has queued, in order."""

    def __init__(self):
        self.host = self.gpu = 0.0

    def queue(self, host_seconds, gpu_seconds):
        self.host += host_seconds
        self.gpu = max(self.gpu, self.host) + gpu_seconds

    def wait(self):
        self.host = max(self.host, self.gpu)

    def event(self, enable_timing):
        event = types.SimpleNamespace(synchronize=self.wait)
        event.record = lambda: setattr(event, "at", max(self.gpu, self.host))
        event.query = lambda: self.host >= event.at
        event.elapsed_time = lambda end: (end.at - event.at) * 1e3
        return event


@pytest.fixture
def timeline(monkeypatch):
    made = Timeline()
    monkeypatch.setattr(torch.cuda, "Event", made.event)
    monkeypatch.setattr(internals, "keep_gpu_busy", lambda cycles: made.queue(0, cycles / 2e9))
    return made


def test_gpu_time_leaves_out_the_host(timeline):
    jobs = {
        "bound by the GPU": lambda: timeline.queue(1e-4, 2e-3),
        "bound by the host": lambda: timeline.queue(1e-3, 1e-4),
        "a slow host": lambda: timeline.queue(1e-2, 3e-4),
        "waits": lambda: (timeline.queue(1e-4, 1e-3), timeline.wait()),
    }
    want = {"bound by the GPU": 2e-3, "bound by the host": 1e-4, "a slow host": 3e-4}
    assert measure.median_gpu_seconds(jobs) == pytest.approx(want)


def test_gpu_time_reaches_the_report(timeline, monkeypatch):
    def costing(seconds):
        def attend(q, k, v):
            timeline.queue(1e-5, seconds)
            return reference.attention(q, k, v, boundaries([9]), causal=True)[0]

        return lambda problem: peers.Peer(attend)

    monkeypatch.setitem(race.__globals__, "has_gpu_clock", lambda device: True)
    monkeypatch.setitem(peers.PEERS, "varattn", costing(1e-3))
    monkeypatch.setitem(peers.PEERS, "cudnn", costing(3e-3))
    results = race(Problem([9], SHAPE), ["varattn", "cudnn"], 1e-9)
    assert results["cudnn"]["total_gpu_seconds"] == pytest.approx(3e-3)
    workload = {"name": "one", "lengths": [9], "forward_flops": 1, "backward_flops": 1}
    text = report.section(workload | {"results": results}, set())
    row = text.partition("GPU time")[2].splitlines()[3]
    assert row.split()[:5] == ["cudnn", "3.000", "3.00", "3.000", "3.00"]
