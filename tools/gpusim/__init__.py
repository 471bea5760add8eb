"""A stand-in GPU: runs the shipped launch paths on CPU tensors."""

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
