"""A stand-in GPU: runs the shipped launch paths on CPU tensors.

- `interpreter` runs Triton's interpreter. It proves the algorithm and the bounds of every access,
  but cannot see compiler errors, alignment or TF32.
- `driver` and `triton_launcher` prove that a kernel compiles for a card and fits it, and that its
  arguments are packed right. They give no results, and do not cover AMD's launcher.
- `cuda_driver` and `libcuda` do so for the CUDA backends, with tensor maps, contexts, streams and
  capture. They lack a real driver's quirks.
- `emulator` and `ptx` run the compiled PTX in 16 bits, and find stray accesses, deadlocks, races
  between warps in shared memory, and bank conflicts. Copies and `wgmma` complete as late as they
  may. They cannot see time, races within a warp or in global memory, bugs in ptxas, TF32, sm_100 or
  AMD. Their layouts are confirmed on products that Triton compiled.
"""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def fresh_launches() -> Iterator[None]:
    """Keep the launches made inside apart from those outside: each is bound to its driver."""
    from varattn.backends.launch import forget  # late: bench.overhead also runs older releases

    forget()
    try:
        yield
    finally:
        forget()
