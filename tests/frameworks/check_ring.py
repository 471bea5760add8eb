"""ring-flash-attn on two processes, against one. torchrun runs this file as its worker."""

import subprocess
import sys

import torch
from torch import distributed

import varattn

LENGTHS = [40, 8, 132]


def work():
    import ring_flash_attn as ring

    distributed.init_process_group("gloo")
    rank, cu = distributed.get_rank(), torch.tensor([0, *LENGTHS]).cumsum(0).int()
    torch.manual_seed(0)
    # In float32, its sums would share memory with the buffers that each step overwrites.
    q, k, v, dout = (torch.randn(sum(LENGTHS), heads, 32).half() for heads in (4, 2, 2, 4))

    def results(attend, q, k, v, dout):
        inputs = [x.clone().requires_grad_() for x in (q, k, v)]
        out = attend(*inputs)
        return out, *torch.autograd.grad(out, inputs, dout)

    def halves(x):
        return torch.cat([rows.chunk(2)[rank] for rows in x.split(LENGTHS)])

    def zigzag(x):
        quarters = (rows.chunk(4) for rows in x.split(LENGTHS))
        return torch.cat([rows[n] for rows in quarters for n in (rank, 3 - rank)])

    want = results(lambda *x: varattn.varlen_attention(*x, cu, causal=True), q, k, v, dout)
    for function, share in (
        (ring.ring_flash_attn_varlen_func, halves),
        (ring.zigzag_ring_flash_attn_varlen_func, zigzag),
    ):
        got = results(
            lambda *x, function=function: function(*x, cu // 2, max(LENGTHS) // 2, causal=True),
            *map(share, (q, k, v, dout)),
        )
        for name, x, y in zip(("out", "dq", "dk", "dv"), got, want, strict=True):
            rounded = name == "dq" and share is halves  # that function casts it to bfloat16
            torch.testing.assert_close(x, share(y), rtol=2**-8 * rounded, atol=4e-3)
    distributed.destroy_process_group()


def test_varlen_ring_attention_and_its_zigzag_form():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command = [*torchrun, "--standalone", "--local-addr=127.0.0.1", __file__]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]


if __name__ == "__main__":
    work()
