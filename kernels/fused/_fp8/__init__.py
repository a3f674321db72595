"""The matmuls of a training step in fp8. `kernels/fp8.py` has the formats and the sites."""

from .cast import fp8_linear
from .heads import fp8_qk_norm
from .loss import fp8_loss
from .mlp import fp8_mlp
from .norm import fp8_norm
from .recurrence import fp8_recurrence

__all__ = ["fp8_linear", "fp8_loss", "fp8_mlp", "fp8_norm", "fp8_qk_norm", "fp8_recurrence"]
