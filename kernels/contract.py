"""What both backends accept, and the dtypes that they return. No check reads a tensor's values."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
INDICES = (torch.int64, torch.int32)
REDUCTIONS = ("mean", "sum", "none")


def promoted(*tensors: Tensor | None) -> torch.dtype:
    """The dtype that holds all of `tensors`."""
    dtype, *others = [tensor.dtype for tensor in tensors if tensor is not None]
    for other in others:
        dtype = torch.promote_types(dtype, other)
    return dtype


def accumulator(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which arithmetic on `dtype` is done."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def autocast_dtype(x: Tensor) -> torch.dtype:
    """The dtype in which `x` would enter a matmul. Autocast leaves fp64 alone."""
    if x.dtype != torch.float64 and torch.is_autocast_enabled(x.device.type):
        return torch.get_autocast_dtype(x.device.type)
    return x.dtype


def check_tensor(
    name: str,
    tensor: Tensor,
    *,
    dtypes: Sequence[torch.dtype] = FLOATS,
    shape: Sequence[int] | None = None,
    device_of: Tensor | None = None,
) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if tensor.dtype not in dtypes:
        expected = " or ".join(str(dtype) for dtype in dtypes)
        raise TypeError(f"{name} must have dtype {expected}, got {tensor.dtype}")
    if shape is not None and tuple(tensor.shape) != tuple(shape):
        raise ValueError(f"{name} must have shape {list(shape)}, got {list(tensor.shape)}")
    if device_of is not None and tensor.device != device_of.device:
        raise ValueError(f"{name} must be on device {device_of.device}, got {tensor.device}")


def _require_shape(condition: bool, name: str, tensor: Tensor, expected: str) -> None:
    if not condition:
        raise ValueError(f"{name} must have shape {expected}, got {list(tensor.shape)}")


def check_scan(state: Tensor | None, resets: Tensor | None, **sequences: Tensor) -> None:
    (first_name, first), *others = sequences.items()
    check_tensor(first_name, first)
    _require_shape(first.ndim == 3, first_name, first, "[batch, time, channels]")
    for name, other in others:
        check_tensor(name, other, shape=first.shape, device_of=first)
    if state is not None:
        check_tensor("state", state, shape=(first.shape[0], first.shape[2]), device_of=first)
    if resets is not None:
        check_tensor("resets", resets, dtypes=[torch.bool], shape=first.shape[:2], device_of=first)


def check_gates(
    gate: Tensor, logits: bool, gate_bias: Tensor | None, out_gate: Tensor | None
) -> None:
    if out_gate is not None:
        check_tensor("out_gate", out_gate, shape=gate.shape, device_of=gate)
    if gate_bias is not None:
        if not logits:
            raise ValueError("gate_bias is added to logits: it needs logits=True, got False")
        check_tensor("gate_bias", gate_bias, shape=gate.shape[2:], device_of=gate)


def check_swiglu(packed: Tensor) -> None:
    check_tensor("packed", packed)
    even = packed.ndim > 0 and packed.shape[-1] % 2 == 0
    _require_shape(even, "packed", packed, "[..., 2 * width], with an even last axis")


def check_softmax(
    x: Tensor, dim: int, mask: Tensor | None, causal: bool, dtype: torch.dtype | None
) -> None:
    check_tensor("x", x)
    if not -x.ndim <= dim < x.ndim:
        raise ValueError(f"dim must name one of the {x.ndim} axes of x, got {dim}")
    _require_shape(x.ndim >= 2 or not causal, "x", x, "[..., queries, keys] with causal=True")
    if dtype is not None and dtype not in FLOATS:
        raise TypeError(f"dtype must be one of {FLOATS}, got {dtype}")
    if mask is not None:
        check_tensor("mask", mask, dtypes=(torch.bool, *FLOATS), device_of=x)
        sizes = zip(mask.shape[::-1], x.shape[::-1], strict=False)
        if mask.ndim > x.ndim or any(got != 1 and got != expected for got, expected in sizes):
            raise ValueError(f"mask must broadcast to {list(x.shape)}, got {list(mask.shape)}")


def _check_loss_options(reduction: str, label_smoothing: float, z_loss: float) -> None:
    if reduction not in REDUCTIONS:
        raise ValueError(f"reduction must be one of {REDUCTIONS}, got {reduction!r}")
    if not 0.0 <= label_smoothing <= 1.0:
        raise ValueError(f"label_smoothing must be between 0 and 1, got {label_smoothing}")
    if not z_loss >= 0.0:
        raise ValueError(f"z_loss must be 0 or more, got {z_loss}")


def check_cross_entropy(
    logits: Tensor, target: Tensor, reduction: str, label_smoothing: float, z_loss: float
) -> None:
    check_tensor("logits", logits)
    has_classes = logits.ndim > 0 and logits.shape[-1] > 0
    _require_shape(has_classes, "logits", logits, "[..., classes], with at least one class")
    check_tensor("target", target, dtypes=INDICES, shape=logits.shape[:-1], device_of=logits)
    _check_loss_options(reduction, label_smoothing, z_loss)


def check_linear_cross_entropy(
    x: Tensor, weight: Tensor, target: Tensor, reduction: str, label_smoothing: float, z_loss: float
) -> None:
    check_tensor("x", x)
    _require_shape(x.ndim > 0, "x", x, "[..., width]")
    check_tensor("weight", weight, device_of=x)
    has_classes = weight.ndim == 2 and weight.shape[0] > 0
    _require_shape(has_classes, "weight", weight, "[classes, width], with at least one class")
    check_tensor("weight", weight, shape=(weight.shape[0], x.shape[-1]))
    if autocast_dtype(weight) != autocast_dtype(x):
        raise TypeError(f"weight must have the dtype of x, {x.dtype}, got {weight.dtype}")
    check_tensor("target", target, dtypes=INDICES, shape=x.shape[:-1], device_of=x)
    _check_loss_options(reduction, label_smoothing, z_loss)


def check_other(other: Tensor, target: Tensor) -> None:
    dtypes = (torch.float32, torch.float64)
    check_tensor("other", other, dtypes=dtypes, shape=target.shape, device_of=target)


def check_mean_pool(x: Tensor, chunk_size: int | None, cu_seqlens: Tensor | None) -> None:
    check_tensor("x", x)
    _require_shape(x.ndim >= 2, "x", x, "[batch, time, ...]")
    if chunk_size is not None and (not isinstance(chunk_size, int) or chunk_size < 1):
        raise ValueError(f"chunk_size must be a positive integer or None, got {chunk_size!r}")
    if cu_seqlens is not None:
        _require_shape(x.shape[0] == 1, "x", x, "[1, time, ...] with cu_seqlens")
        check_tensor("cu_seqlens", cu_seqlens, dtypes=INDICES, device_of=x)
        is_offsets = cu_seqlens.ndim == 1 and cu_seqlens.shape[0] > 0
        _require_shape(is_offsets, "cu_seqlens", cu_seqlens, "[sequences + 1]")


def check_segment_mean(x: Tensor, starts: Tensor, lengths: Tensor) -> None:
    check_mean_pool(x, None, None)
    check_tensor("starts", starts, dtypes=INDICES, device_of=x)
    per_sequence = starts.ndim == 2 and starts.shape[0] == x.shape[0]
    _require_shape(per_sequence, "starts", starts, "[batch, segments], with the batch of x")
    check_tensor("lengths", lengths, dtypes=INDICES, shape=starts.shape, device_of=x)


def check_pooled_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    resets: Tensor | None,
    chunk_size: int,
    local: int,
    top: int,
    window: int,
    recency: float,
) -> None:
    check_tensor("q", q)
    _require_shape(q.ndim == 4, "q", q, "[batch, time, heads, dim]")
    for name, tensor in (("k", k), ("v", v)):
        check_tensor(name, tensor, shape=q.shape, device_of=q)
        if autocast_dtype(tensor) != autocast_dtype(q):
            raise TypeError(f"{name} must have the dtype of q, {q.dtype}, got {tensor.dtype}")
    if resets is not None:
        check_tensor("resets", resets, dtypes=[torch.bool], shape=q.shape[:2], device_of=q)
    sizes = (
        ("chunk_size", chunk_size, 1),
        ("local", local, 1),
        ("top", top, 0),
        ("window", window, 1),
    )
    for name, size, minimum in sizes:
        if not isinstance(size, int) or size < minimum:
            raise ValueError(f"{name} must be an integer of at least {minimum}, got {size!r}")
    if not 0 <= recency < math.inf:
        raise ValueError(f"recency must be finite and at least 0, got {recency!r}")


def check_pointer_logsumexp(
    q: Tensor, k: Tensor, tokens: Tensor, targets: Tensor, resets: Tensor | None, reach: int | None
) -> None:
    check_tensor("q", q)
    _require_shape(q.ndim == 3, "q", q, "[batch, time, dim]")
    check_tensor("k", k, shape=q.shape, device_of=q)
    if autocast_dtype(k) != autocast_dtype(q):
        raise TypeError(f"k must have the dtype of q, {q.dtype}, got {k.dtype}")
    check_tensor("tokens", tokens, dtypes=INDICES, shape=q.shape[:2], device_of=q)
    check_tensor("targets", targets, dtypes=INDICES, shape=q.shape[:2], device_of=q)
    if resets is not None:
        check_tensor("resets", resets, dtypes=[torch.bool], shape=q.shape[:2], device_of=q)
    if reach is not None and (not isinstance(reach, int) or reach < 1):
        raise ValueError(f"reach must be a positive integer or None, got {reach!r}")


def check_add_rms_norm(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> None:
    check_tensor("x", x)
    _require_shape(x.ndim > 0, "x", x, "[..., width]")
    if residual is not None:
        check_tensor("residual", residual, shape=x.shape, device_of=x)
    check_tensor("weight", weight, shape=x.shape[-1:], device_of=x)
    if not eps >= 0.0:
        raise ValueError(f"eps must be 0 or more, got {eps}")
