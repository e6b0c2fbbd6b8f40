import pytest

from tests.gpu.devices import Pretend, Real


@pytest.fixture(params=[pytest.param(Pretend, id="pretend"), pytest.param(Real, id="real", marks=pytest.mark.gpu)])
def gpu(request):
    """The same test runs on the pretend GPU in `make test`, and on a real one in `make gpu-check`."""
    return request.param()


@pytest.fixture
def pretend():
    return Pretend()


@pytest.fixture
def real():
    return Real()
