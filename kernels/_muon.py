"""What both backends of Muon share."""

from torch import Tensor

# The quintic of Jordan et al. (2024), which torch's Muon uses too.
NEWTON_SCHULZ, NEWTON_SCHULZ_STEPS = (3.4445, -4.7750, 2.0315), 5


def norms(stack: Tensor) -> Tensor:
    """Divided by these, the matrices have singular values of at most 1, where it converges."""
    return stack.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
