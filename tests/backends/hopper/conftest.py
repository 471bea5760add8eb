import pytest

from tests.targets import target_named
from tools.gpusim.cuda_driver import CudaDriver, attached


@pytest.fixture
def driver():
    """The stand-in, even where there is a GPU. Each of its blocks takes several items."""
    with attached(CudaDriver("sm_90", multiprocessors=2)) as stand_in:
        yield stand_in


@pytest.fixture(params=["hopper"])
def target(request):
    with target_named(request.param) as ready:
        yield ready
