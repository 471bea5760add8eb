"""On a GPU, what the CPU refuses at once raises at a later call, and nothing else does."""

import functools
import random
import subprocess
import sys
from unittest import mock

import pytest
import torch

import varattn
from tests import ROOT
from tests.models import examples, flattened, tiny
from tests.problem import boundaries
from tests.targets import late_error, needs_gpu
from tools.call_counts import unread_boundaries
from varattn.backends.boundaries import read_boundaries, read_sequences
from varattn.backends.late_errors import mailbox_of
from varattn.plan.describe import describe_batch, describe_call

on_gpu_backends = pytest.mark.parametrize("target", ["triton", "cuda", "hopper"], indirect=True)
with_caches = pytest.mark.parametrize("target", ["triton", "cuda"], indirect=True)
GOOD = {"cu_seqlens": [0, 4, 6, 9]}
BAD = {
    r"cu_seqlens starts at -1;": {"cu_seqlens": [-1, 4, 6, 9]},
    r"cu_seqlens falls to 3 at entry 2;": {"cu_seqlens": [0, 4, 3, 9]},
    r"cu_seqlens ends at 10;": {"cu_seqlens": [0, 4, 6, 10]},
    r"cu_seqlens ends at 2147483647;": {"cu_seqlens": [0, 4, 6, 2**32 + 9]},
    r"seqused_q\[1\] is 3;": {"seqused_q": [4, 3, 0]},
    r"cu_seqlens_k starts at -2;": {"cu_seqlens_k": [-2, 4, 6, 9]},
    r"cu_seqlens_k falls to 5 at entry 3;": {"cu_seqlens_k": [0, 4, 6, 5]},
    r"the keys' cu_seqlens ends at 12;": {"cu_seqlens_k": [0, 4, 6, 12]},
    r"seqused_k\[2\] is -1;": {"seqused_k": [4, 2, -1]},
    r"parents\[1\] is 1; it must be -1 or": {"parents": [-1, 1, -1]},
    r"parents\[2\] is 0, whose descendants": {"parents": [-1, -1, 0]},
}
BAD_CACHES = {
    r"sequence 1 has 9 keys;": {"cache_seqlens": [2, 9]},
    r"sequence 0 has -1 keys;": {"cache_seqlens": [2, 5], "cache_leftpad": [3, 0]},
    r"sequence 1 has a key in slot -2;": {"cache_leftpad": [0, -2]},
    r"sequence 1 has a key in slot 8;": {"cache_seqlens": [2, 9], "cache_leftpad": [0, 3]},
    r"row 1 of block_table, or of cache_batch_idx, has 4;": {"block_table": [[0, 1], [2, 4]]},
    r"sequence 0 has -1 keys; ": {"cache_seqlens": [-1, 5], "appends": True},
}


@pytest.fixture(autouse=True)
def _as_on_a_gpu():
    with unread_boundaries():
        yield


def on(target, lists, dtype=torch.int64):
    return {name: torch.tensor(x, dtype=dtype, device=target.device) for name, x in lists.items()}


def rows(target, *shape):
    return torch.ones(*shape, 1, 64, dtype=torch.float16, device=target.device)


def attend(target, q=None, **lists):
    q = rows(target, 9) if q is None else q
    out = varattn.varlen_attention(q, q, q, backend=target.backend, **on(target, GOOD | lists))
    out.cpu()  # the device has then done its part
    return out


@on_gpu_backends
@pytest.mark.parametrize("message", BAD)
def test_the_next_call_raises_once_and_the_device_stays_usable(target, message):
    attend(target, **BAD[message])
    with pytest.raises(ValueError, match=f"^{message}.*an earlier call"):
        attend(target)
    assert torch.equal(attend(target), rows(target, 9))


@on_gpu_backends
def test_the_backward_raises(target):
    out = attend(target, rows(target, 9).requires_grad_(), cu_seqlens=[0, 10])
    with pytest.raises(ValueError, match="ends at 10"):
        out.sum().backward()


@on_gpu_backends
def test_on_request_the_call_itself_raises(target, monkeypatch):
    monkeypatch.setenv("VARATTN_CHECK", "1")
    with pytest.raises(ValueError, match=r"must not pass the 9 rows given$"):
        attend(target, cu_seqlens=[0, 10])


@on_gpu_backends
def test_the_last_of_many_sequences(target):
    attend(target, cu_seqlens=[*[0] * 300, 9, 8])
    assert "falls to 8 at entry 301" in late_error()


@with_caches
@pytest.mark.parametrize("message", BAD_CACHES)
def test_a_cache(target, message, monkeypatch):
    monkeypatch.setenv("VARATTN_BACKEND", target.backend)

    def decode(appends=False, **changes):
        lists = {"cache_seqlens": [2, 5], "block_table": [[0, -7], [2, 3]], **changes}
        q, k, v = rows(target, 2, 1), rows(target, 4, 4), rows(target, 4, 4)
        new = [q, q] * appends
        return varattn.flash_attn_with_kvcache(q, k, v, *new, **on(target, lists)).cpu()

    decode(**BAD_CACHES[message])
    with pytest.raises(ValueError, match=f"^{message}"):
        decode()
    assert decode(appends=True).eq(1).all()


@on_gpu_backends
def test_random_indices_are_refused_just_where_the_cpu_refuses_them(target):
    rng, verdicts = random.Random(0), set()
    for _ in range(24):
        lengths = [rng.randrange(3) for _ in range(5)]
        lists = {"cu_seqlens": boundaries(lengths).tolist(), "seqused_k": lengths}
        lists["parents"] = [rng.randint(max(b - 2, -1), b - 1) for b in range(5)]
        changed = rng.choice([*lists.values()])
        changed[rng.randrange(5)] += rng.choice([-1, 0, 1])
        q = rows(target, 9)
        try:
            read_sequences(describe_call(describe_batch(**on(target, lists)), q, q, q))
            refused = False
        except ValueError:
            refused = True
        attend(target, **lists)
        assert bool(late_error()) == refused, lists
        verdicts.add(refused)
    assert verdicts == {False, True}


def test_indices_that_no_kernel_sees_are_checked_when_their_copy_arrives(monkeypatch):
    stream, mailbox, cu = mock.Mock(), mailbox_of(torch.device("cpu")), torch.tensor([0, 5, 3])
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: stream)
    stream.record_event().query.return_value = False
    mailbox.check_later(functools.partial(read_boundaries, "cu_seq_lens_q"), cu)
    cu.zero_()
    assert late_error() is None
    stream.record_event().query.return_value = True
    assert "cu_seq_lens_q falls from 5 to 3 at entry 2; it must not decrease. This" in late_error()


LAST_CALL = """
from tests.backends.test_late_errors import attend, unread_boundaries
from tests.targets import target_named
with target_named("cuda") as target, unread_boundaries():
    attend(target, cu_seqlens=[0, 10])
"""


@pytest.mark.gpu
def test_a_process_that_ends_prints_the_error():
    command = [sys.executable, "-c", LAST_CALL]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert "varattn: ValueError: cu_seqlens ends at 10" in done.stderr


@needs_gpu
@pytest.mark.gpu
@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"cu_seq_lens_q": [0, 9, 5, 14], "cu_seq_lens_k": [0, 9, 5, 14]}, ValueError, "falls"),
        ({"cu_seq_lens_q": [0, 5, 9, 15], "cu_seq_lens_k": [0, 5, 9, 15]}, ValueError, "ends at"),
        ({"cu_seq_lens_k": [0, 4, 9, 14]}, NotImplementedError, "differs"),
    ],
)
def test_a_models_boundaries_which_the_kernels_never_see(change, kind, message):
    model = tiny("llama", "varattn")
    good = flattened(examples([5, 4, 5]), return_flash_attn_kwargs=True, return_position_ids=False)
    del good["labels"]

    def run(*batches):
        return [model(**batch).logits.cpu() for batch in batches]

    (want,) = run(good)
    with pytest.raises(kind, match=f"{message}.*an earlier call"):
        run(good | {name: torch.tensor(x).cuda() for name, x in change.items()}, good)
    assert torch.equal(run(good)[0], want)
