"""What both backends of Muon share."""

from torch import Tensor

# The quintic of Jordan et al. (2024), which torch's Muon uses too.
NEWTON_SCHULZ, NEWTON_SCHULZ_STEPS = (3.4445, -4.7750, 2.0315), 5


def normalised(stack: Tensor) -> Tensor:
    """Each matrix with its singular values at most 1, where the iteration converges."""
    return stack / stack.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
