"""The ops and shapes that are timed, each with its floor: the least work that it could take."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Workload:
    op: str  # a function of both backends
    shape: tuple[int, ...]
    inputs: Callable[[], Sequence[Any]]  # fresh random arguments, in order
    elements_moved: int = 0  # forward and backward, with each tensor read or written once
    matmuls: tuple[int, int, int] | None = None  # or: a linear layer's rows, inputs and outputs

    @property
    def label(self) -> str:
        return "×".join(map(str, self.shape))


SEQUENCES = [(16, 2048, 768), (8, 4096, 2048)]
ROWS = [(32768, 1024), (32768, 4096), (8192, 50304), (2048, 262144)]
GPU_SHAPES: dict[str, list[Any]] = {
    "linear_scan": SEQUENCES[:1],
    "gated_scan": [*SEQUENCES, (1, 65536, 768)],
    "packed_scan": SEQUENCES,  # as the model calls it: logits, bias, resets and output gate
    "swiglu": [(32768, 2048), (32768, 2816)],
    "swiglu_mlp": [(32768, 768, 2048)],
    "softmax": ROWS,
    "log_softmax": ROWS,
    "pooled_attention": [(16, 2048, 12, 64)],
    "pointer_logsumexp": [(16, 2048, 128)],
    "cross_entropy": [(32768, 8192), (8192, 50304)],
    "linear_cross_entropy": [(32768, 768, 50304), (32768, 768, 50257), (32768, 768, 128256)],
    "mean_pool": [(16, 2048, 12, 64), (8, 8192, 16, 128)],
    "segment_mean": SEQUENCES[:1],
    "add_rms_norm": [(32768, 768), (16384, 4096)],
}
POOL_CHUNK, SEGMENT = 64, 16
POINTER_CLASSES = 64  # few, so that most targets have a match


def workloads(ops: list[str], device: torch.device, dtype: torch.dtype) -> Iterator[Workload]:
    """Without a GPU, each op gets one shape that is small enough to interpret."""
    for op in ops:
        shapes = GPU_SHAPES[op]
        if device.type != "cuda":
            shapes = [tuple(min(size, 2 if size <= 16 else 96) for size in shapes[0])]
        for shape in shapes:
            yield _workload(op, shape, device, dtype)


def _workload(
    op: str, shape: tuple[int, ...], device: torch.device, dtype: torch.dtype
) -> Workload:
    def normal(*sizes: int, std: float = 1.0) -> Tensor:
        return torch.randn(sizes or shape, device=device, dtype=dtype) * std

    def classes() -> Tensor:
        return torch.randint(shape[-1], shape[:1], device=device)

    def projection() -> tuple[Any, ...]:
        resets = torch.rand(shape[:2], device=device) < 1 / 512
        bias, shift = normal(width).float() - 3, normal(width).float().sigmoid()
        return normal(*shape[:2], 3 * width), bias, None, resets, "sigmoid", shift

    def head() -> tuple[Any, ...]:
        return normal(*shape[:2]), normal(width, shape[1], std=0.02), classes()

    def copied_text() -> tuple[Any, ...]:
        text = torch.randint(POINTER_CLASSES, (shape[0], shape[1] + 1), device=device)
        return normal(), normal(), text[:, :-1], text[:, 1:]

    def segments() -> tuple[Any, ...]:
        starts = torch.arange(0, shape[1], SEGMENT, device=device).repeat(shape[0], 1)
        return normal(), starts, torch.full_like(starts, SEGMENT)

    size, rows, width = math.prod(shape), shape[0], shape[-1]
    match op:
        case "linear_scan" | "gated_scan":
            return Workload(op, shape, lambda: (normal().sigmoid(), normal()), 8 * size)
        case "packed_scan":
            return Workload(op, shape, projection, 11 * size)
        case "swiglu":
            return Workload(op, shape, lambda: (normal(rows, 2 * width),), 8 * size)
        case "swiglu_mlp":
            sizes = [(rows, shape[1]), (2 * width, shape[1]), (shape[1], width)]
            matmuls = (rows, shape[1], 3 * width)
            return Workload(op, shape, lambda: [normal(*s, std=0.1) for s in sizes], 0, matmuls)
        case "softmax" | "log_softmax":
            return Workload(op, shape, lambda: (normal(),), 5 * size)
        case "pooled_attention":
            # Keys of ±1 have means that no dtype rounds, so every form makes the same choices.
            return Workload(op, shape, lambda: (normal(), normal().sign(), normal()), 12 * size)
        case "pointer_logsumexp":  # a query sees half its sequence, on average
            matmuls = (rows * shape[1], width, shape[1] // 2)
            return Workload(op, shape, copied_text, matmuls=matmuls)
        case "cross_entropy":
            return Workload(op, shape, lambda: (normal(), classes()), 3 * size)
        case "linear_cross_entropy":
            padded = 64 * math.ceil(width / 64)
            return Workload(op, shape, head, matmuls=(rows, shape[1], padded))
        case "mean_pool":
            moved = 2 * (size + size // POOL_CHUNK)
            return Workload(op, shape, lambda: (normal(), POOL_CHUNK), moved)
        case "segment_mean":
            return Workload(op, shape, segments, 2 * (size + size // SEGMENT))
        case "add_rms_norm":
            return Workload(op, shape, lambda: (normal(), normal(), normal(width)), 8 * size)
    raise ValueError(f"no workload for {op}")
