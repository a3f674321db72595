"""Ragged inputs for every op and every path through it.

A case's name starts with its op. The one that bears the op's name alone is its main case, which
the quick suite puts through every test.
"""

import math

import torch

from comparison import DEVICE, randn


def chance(probability, *shape):
    return (torch.rand(shape) < probability).to(DEVICE)


def indices(*values, dtype=torch.int64):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def targets(classes, *shape):
    """Random targets, of which the first is ignored and the last is the last class."""
    target = torch.randint(classes, shape, device="cpu")
    target.view(-1)[0], target.view(-1)[-1] = -100, classes - 1
    return target.to(DEVICE)


def _linear_loss(dtype, rows, width, classes, **options):
    weight = randn(classes, width, dtype=dtype, scale=2 / math.sqrt(width))
    x = randn(2, rows, width, dtype=dtype)
    return {"x": x, "weight": weight, "target": targets(classes, 2, rows), **options}


def mixture_inputs(dtype, rows, width, classes):
    """`other` is `-inf` for some targets, and outweighs the softmax for about half the rest."""
    other = randn(rows, 2, dtype=torch.promote_types(dtype, torch.float32), scale=3).T
    other.sub_(math.log(classes) + 2).masked_fill_(chance(0.3, 2, rows), -math.inf)
    return _linear_loss(dtype, rows, width, classes, other=other)


def model_scan(dtype, batch, length, width, activation="sigmoid"):
    return {
        "packed": randn(batch, length, 3 * width, dtype=dtype),
        "gate_bias": randn(width, dtype=dtype) - 4,
        "state": randn(batch, width, dtype=dtype),
        "resets": chance(0.01, batch, length),
        "activation": activation,
        "state_shift": randn(width, dtype=dtype) if activation == "sigmoid" else None,
    }


def _sliced_scan(dtype):
    arguments = model_scan(dtype, 1, 70, 19)
    del arguments["activation"], arguments["state_shift"]
    gate, value, out_gate = arguments.pop("packed").chunk(3, dim=-1)
    return {"gate": gate, "value": value, "out_gate": out_gate, "logits": True, **arguments}


def packed_heads(dtype, batch, length, heads, head_dim, documents=()):
    """`q`, `k` and `v` as slices of one projection, and `resets` at the `(batch, token)` given.

    The keys are multiples of 1/2. Their means over chunks of a power of 2 are then exact,
    and every dtype chooses the same chunks.
    """
    q, k, v = randn(batch, length, 3, heads, head_dim, dtype=dtype).unbind(2)
    k.mul_(2).round_().div_(2)
    resets = torch.zeros(length, batch, dtype=torch.bool, device=DEVICE).T
    for place in documents:
        resets[place] = True
    return {"q": q, "k": k, "v": v, "resets": resets if documents else None}


def pointer_inputs(dtype, batch, length, dim, *, classes=5, documents=()):
    """`q` and `k` as slices of one projection, and `resets` at the `(batch, token)` given."""
    q, k = randn(batch, length, 2, dim, dtype=dtype).unbind(2)
    text = torch.randint(classes, (length + 1, batch)).to(DEVICE).T
    wanted = text[:, 1:].masked_fill(chance(0.1, batch, length), -100)
    resets = torch.zeros(length, batch, dtype=torch.bool, device=DEVICE).T
    for place in documents:
        resets[place] = True
    resets = resets if documents else None
    return {"q": q, "k": k, "tokens": text[:, :-1], "targets": wanted, "resets": resets}


def _grouped(dtype, batch, length, heads, kv_heads, dim, norms):
    angles = randn(batch if norms else 1, length, dim // 2, scale=3)
    packed = randn(batch, length, heads + 2 * kv_heads, dim, dtype=dtype)
    arguments = {"packed": packed, "kv_heads": kv_heads, "table": (angles.cos(), angles.sin())}
    gains = {name: randn(dim, dtype=dtype) for name in ("q_gain", "k_gain")}
    return arguments | gains | {"eps": 0.25} if norms else arguments


def _projected(dtype, batch, length, heads, head_dim, rope):
    return {
        "packed": randn(batch, length, 3, heads, head_dim, dtype=dtype),
        "key_shift": randn(heads * head_dim, dtype=dtype, scale=0.3) + 0.5,
        "resets": chance(0.1, length, batch).T,
        "rope": rope,
    }


def _pointer_projection(packed, dim, **rope):
    scalars = {name: randn(1, dtype=packed.dtype) for name in ("log_scale", "gate_bias")}
    return {"packed": packed, **scalars, "dim": dim, **rope}


def _float_mask(dtype):
    return randn(5, 1, 19, dtype=dtype).masked_fill(chance(0.3, 5, 1, 19), -math.inf)


CASES = {
    "linear_scan": lambda d: {
        "a": randn(2, 67, 5, dtype=d, scale=0.8),
        "b": randn(2, 5, 67, dtype=d).transpose(1, 2),
        "state": randn(5, 2, dtype=d).T,
        "resets": chance(0.05, 67, 2).T,
    },
    "gated_scan": _sliced_scan,
    "gated_scan-plain": lambda d: {
        "gate": randn(1, 133, 37, dtype=d).sigmoid() / 16,
        "value": randn(1, 133, 37, dtype=d),
    },
    "packed_scan": lambda d: model_scan(d, 2, 21, 16),
    "packed_scan-silu": lambda d: model_scan(d, 2, 21, 16, "silu"),
    "packed_scan-split-time": lambda d: model_scan(d, 1, 530, 16),
    "swiglu": lambda d: {"packed": randn(3, 7, 2 * 1031, dtype=d, scale=3)},
    "swiglu-transposed": lambda d: {"packed": randn(10, 9, dtype=d).T},
    "swiglu_mlp": lambda d: {
        "x": randn(2, 75, 72, dtype=d),
        "up_weight": randn(2 * 136, 72, dtype=d, scale=0.2),
        "down_weight": randn(72, 136, dtype=d, scale=0.2),
    },
    "swiglu_mlp-odd": lambda d: {
        "x": randn(9, 7, dtype=d),
        "up_weight": randn(22, 7, dtype=d),
        "down_weight": randn(7, 11, dtype=d),
    },
    "softmax": lambda d: {"x": randn(301, 45, dtype=d, scale=3)},
    "softmax-inner-axis": lambda d: {
        "x": randn(3, 21, 4, 5, dtype=d),
        "dim": 1,
        "mask": chance(0.6, 21, 1, 5),
        "causal": True,
    },
    "softmax-float-mask": lambda d: {"x": randn(5, 3, 19, dtype=d), "mask": _float_mask(d)},
    "softmax-long": lambda d: {"x": randn(2, 40003, dtype=d, scale=2), "mask": chance(0.9, 40003)},
    "log_softmax": lambda d: {
        "x": randn(19, 3, 5, dtype=d).permute(2, 1, 0),
        "mask": _float_mask(d),
    },
    "log_softmax-causal": lambda d: {"x": randn(2, 9, 6, dtype=d), "causal": True},
    "log_softmax-long": lambda d: {"x": randn(2, 40003, dtype=d, scale=3)},
    "pooled_attention": lambda d: {
        **packed_heads(d, 1, 31, 2, 24, documents=[(0, 3)]),
        "chunk_size": 8,
        "local": 9,
        "top": 2,
        "window": 3,
    },
    "pooled_attention-blocks": lambda d: {
        **packed_heads(d, 2, 203, 1, 16, documents=[(0, 0), (1, 70), (1, 71), (1, 75)]),
        "chunk_size": 16,
        "local": 20,
        "top": 3,
        "window": 6,
    },
    "pooled_attention-long-chunks": lambda d: {
        **packed_heads(d, 1, 290, 1, 72),
        "chunk_size": 128,
        "local": 7,
        "top": 1,
        "window": 2,
    },
    "pooled_attention-window": lambda d: {
        **packed_heads(d, 1, 270, 1, 16, documents=[(0, 262)]),
        "local": 150,
        "top": 0,
    },
    "pointer_logsumexp": lambda d: {
        **pointer_inputs(d, 2, 37, 24, documents=[(0, 3), (0, 4), (1, 33)]),
        "reach": 11,
    },
    "pointer_logsumexp-blocks": lambda d: {
        **pointer_inputs(d, 2, 267, 128, classes=40, documents=[(0, 0), (1, 64), (1, 241)]),
        "reach": 150,
    },
    "pointer_logsumexp-whole": lambda d: {
        **pointer_inputs(d, 1, 192, 5),
        "k": randn(1, 5, 192, dtype=d).mT,
    },
    "pointer_norm": lambda d: _pointer_projection(
        randn(2, 131, 400, dtype=d, scale=3), 128, pairs=8
    ),
    "pointer_norm-odd": lambda d: _pointer_projection(
        randn(2, 18, 9, dtype=d).mT, 5, pairs=2, first=torch.tensor([-1, 2**40 + 77], device=DEVICE)
    ),
    "rope_norm": lambda d: _grouped(d, 2, 21, 4, 2, 6, norms=True),
    "rope_norm-plain": lambda d: _grouped(d, 2, 7, 1, 1, 16, norms=False),
    "rope_norm-blocks": lambda d: _grouped(d, 1, 261, 2, 1, 126, norms=True),
    "qk_norm": lambda d: _projected(d, 2, 21, 2, 6, rope=True),
    "qk_norm-blocks": lambda d: _projected(d, 1, 531, 2, 63, rope=False),
    "cross_entropy": lambda d: {
        "logits": randn(2, 39, 300, dtype=d, scale=3),
        "target": targets(300, 2, 39),
    },
    "cross_entropy-options": lambda d: {
        "logits": randn(9001, 5, dtype=d, scale=3).T,
        "target": targets(9001, 5).int(),
        "reduction": "none",
        "label_smoothing": 0.1,
        "z_loss": 0.01,
    },
    "linear_cross_entropy": lambda d: _linear_loss(d, 75, 72, 301),
    "linear_cross_entropy-per-token": lambda d: _linear_loss(d, 70, 16, 128, reduction="none"),
    "linear_cross_entropy-options": lambda d: _linear_loss(
        d, 70, 13, 67, reduction="sum", label_smoothing=0.1, z_loss=0.01
    ),
    "mixture_loss": lambda d: mixture_inputs(d, 75, 72, 301),
    "mean_pool": lambda d: {"x": randn(2, 50, 3, 7, dtype=d), "chunk_size": 12},
    "mean_pool-whole": lambda d: {"x": randn(2, 70, 150, dtype=d).transpose(1, 2)},
    "mean_pool-sequences": lambda d: {
        "x": randn(1, 45, 6, dtype=d),
        "cu_seqlens": indices(0, 3, 3, 40, dtype=torch.int32),
    },
    "mean_pool-sequence-chunks": lambda d: {
        "x": randn(1, 45, 2, 3, dtype=d),
        "chunk_size": 7,
        "cu_seqlens": indices(0, 3, 3, 40),
    },
    "segment_mean": lambda d: {
        "x": randn(2, 40, 300, dtype=d),
        "starts": indices([30, 2, 5], [0, 20, 39]),
        "lengths": indices([10, 19, 0], [20, 3, 1]),
    },
    "add_rms_norm": lambda d: {
        "x": randn(3, 47, 100, dtype=d),
        "residual": randn(3, 47, 200, dtype=d)[..., ::2],
        "weight": randn(100, dtype=d),
    },
    "add_rms_norm-alone": lambda d: {
        "x": randn(11, 2100, dtype=d),
        "residual": None,
        "weight": randn(2100, dtype=d),
        "eps": 0.1,
    },
}
MAIN_CASES = [case for case in CASES if "-" not in case]
SYNCS_WITH_HOST = {"mean_pool-sequence-chunks"}


def function(backend, case):
    return getattr(backend, case.partition("-")[0])


def _fp8_mlp(rows, width, hidden):
    return {
        "x": randn(2, rows, width, dtype=torch.bfloat16),
        "up_weight": randn(2 * hidden, width, scale=0.2),
        "down_weight": randn(width, hidden, scale=0.2),
    }


# These are judged against eager fp8, and so stand apart from the cases above.
def _fp8_recurrence(batch, length, width, activation="sigmoid"):
    return {
        "x": randn(batch, length, width, dtype=torch.bfloat16),
        "w_in": randn(3 * width, width, scale=0.2),
        "gate_bias": randn(width),
        "w_out": randn(width, width, scale=0.2),
        "resets": (torch.rand(batch, length) < 0.05).to(DEVICE),
        "activation": activation,
        "state_shift": randn(width).sigmoid() if activation == "sigmoid" else None,
    }


def _fp8_heads(batch, length, heads, head_dim, rope):
    width = heads * head_dim
    return {
        "x": randn(batch, length, width, dtype=torch.bfloat16),
        "weight": randn(3 * width, width, scale=0.2),
        "key_shift": randn(width).sigmoid(),
        "resets": chance(0.05, batch, length),
        "head_dim": head_dim,
        "rope": rope,
    }


FP8_CASES = {
    "fp8_linear": lambda: {
        "x": randn(3, 45, 2 * 37, dtype=torch.bfloat16)[..., ::2],
        "weight": randn(50, 37, scale=0.2),
    },
    "fp8_mlp": lambda: _fp8_mlp(75, 136, 144),
    "fp8_mlp-odd": lambda: _fp8_mlp(20, 24, 27),
    "fp8_loss": lambda: _linear_loss(torch.bfloat16, 75, 72, 301),
    "fp8_loss-long": lambda: _linear_loss(torch.bfloat16, 150, 24, 1001),
    "fp8_loss-mixture": lambda: mixture_inputs(torch.bfloat16, 75, 72, 301),
    "fp8_recurrence": lambda: _fp8_recurrence(2, 72, 48),
    "fp8_recurrence-whole-tiles": lambda: _fp8_recurrence(4, 64, 32),
    "fp8_recurrence-silu": lambda: _fp8_recurrence(4, 64, 32, "silu"),
    "fp8_recurrence-odd": lambda: _fp8_recurrence(1, 21, 24),
    "fp8_qk_norm": lambda: _fp8_heads(2, 80, 2, 24, rope=True),
    "fp8_qk_norm-odd": lambda: _fp8_heads(1, 21, 2, 12, rope=False),
}


def fp8_sites(op):
    """Scales that suit the cases, and all differ, so that a site taken for another shows."""
    scales = [16, 128, 1024, 2, 64, 512, 8][: {"fp8_mlp": 7, "fp8_recurrence": 6}.get(op, 3)]
    return [torch.tensor([scale, 0.0], device=DEVICE) for scale in scales]
