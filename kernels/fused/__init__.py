"""Every op as Triton kernels, forward and backward. `eager` says what each computes."""

from ._cross_entropy import cross_entropy
from ._dense_attention import dense_attention as dense_attention
from ._embedding import embed as embed
from ._few_rows import step_linear as step_linear
from ._few_rows import step_recurrence as step_recurrence
from ._fp8 import fp8_linear as fp8_linear
from ._fp8 import fp8_loss as fp8_loss
from ._fp8 import fp8_mlp as fp8_mlp
from ._fp8 import fp8_norm as fp8_norm
from ._fp8 import fp8_qk_norm as fp8_qk_norm
from ._fp8 import fp8_recurrence as fp8_recurrence
from ._launch import compile_ahead as compile_ahead
from ._linear_cross_entropy import linear_cross_entropy
from ._linear_cross_entropy import mixture_loss as mixture_loss
from ._mean_pool import mean_pool, segment_mean
from ._mlp import swiglu_mlp as swiglu_mlp
from ._newton_schulz import descend_orthogonally as descend_orthogonally
from ._newton_schulz import orthogonalised as orthogonalised
from ._optimizer import adamw_step as adamw_step
from ._optimizer import copy_all as copy_all
from ._optimizer import descend as descend
from ._optimizer import nesterov as nesterov
from ._optimizer import norm_and_clip as norm_and_clip
from ._pointer import pointer_logsumexp
from ._pointer_norm import pointer_norm as pointer_norm
from ._pooled_attention import attend_chunks as attend_chunks
from ._pooled_attention import choose_chunks as choose_chunks
from ._pooled_attention import pooled_attention
from ._qk_norm import qk_norm as qk_norm
from ._rms_norm import add_rms_norm
from ._rope_norm import rope_norm as rope_norm
from ._scan import gated_scan, linear_scan
from ._scan import packed_scan as packed_scan
from ._softmax import log_softmax, softmax
from ._step_attention import step_attention as step_attention
from ._step_pointer import step_mixture as step_mixture
from ._step_pointer import step_pointer as step_pointer
from ._swiglu import swiglu

__all__ = [
    "add_rms_norm",
    "cross_entropy",
    "gated_scan",
    "linear_cross_entropy",
    "linear_scan",
    "log_softmax",
    "mean_pool",
    "pointer_logsumexp",
    "pooled_attention",
    "segment_mean",
    "softmax",
    "swiglu",
]
