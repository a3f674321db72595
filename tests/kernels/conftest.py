import pytest
import torch

from gatefuse import kernels


@pytest.fixture(autouse=True)
def poisoned_buffers():
    """In this mode torch fills every fresh buffer with NaN, so a place left unwritten shows."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(params=["fused", "eager"])
def backend(request):
    return getattr(kernels, request.param)
