"""The stand-in H100, on which Triton is interpreted and the CUDA kernels are emulated."""

import contextlib
from unittest import mock

from tools.gpusim.cuda_driver import CudaDriver, attached
from tools.gpusim.interpreter import interpreted
from varattn import backends
from varattn.backends import tuning
from varattn.backends.hopper.variants import table_tiles

CARD = "a stand-in for sm_90"
HOPPER = tuning.Choice("hopper", table_tiles(64, False))


@contextlib.contextmanager
def h100():
    """Gives a function that names the kernels launched since it was last called."""

    def launched():
        names = [x.name for x in driver.launches] + [x[0] for x in triton.launches]
        driver.launches.clear()
        triton.launches.clear()
        return names

    with (
        attached(CudaDriver("sm_90", multiprocessors=2)) as driver,
        interpreted("sm_90") as triton,
        mock.patch.object(backends, "kernels_for", lambda x: ("triton", "cuda")),  # noqa: PT008
    ):
        yield launched


def store(choices, folder=None, card=CARD):
    """Writes a record from each class's choice, and gives its path."""
    path = (folder or tuning.own_folder()) / tuning.file_name(card)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(tuning.encoded(card, {name: x.as_entry() for name, x in choices.items()}))
    return path
