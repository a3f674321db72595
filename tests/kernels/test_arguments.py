"""Inputs at the edge: refused by name, or empty and handled."""

import pytest
import torch

from cases import indices
from comparison import DEVICE, evaluate, randn
from gatefuse import kernels
from gatefuse.kernels import eager, fused

X = randn(2, 5, 4)
HEADS = X[:, :, None]
TARGET = torch.zeros(2, 5, dtype=torch.int64, device=DEVICE)
REFUSALS = {
    r"value must have shape \[2, 5, 1\], got \[2, 5, 4\]": lambda k: k.gated_scan(X[..., :1], X),
    r"state must have shape \[2, 4\], got \[1, 4\]": lambda k: k.linear_scan(X, X, X[:1, 0]),
    r"a must have shape \[batch, time, channels\]": lambda k: k.linear_scan(X[0], X[0]),
    "resets must have dtype torch.bool, got torch.int64": lambda k: k.linear_scan(
        X, X, resets=TARGET
    ),
    "gate_bias .* needs logits=True": lambda k: k.gated_scan(X, X, gate_bias=X[0, 0]),
    "out_gate must be on device": lambda k: k.gated_scan(X, X, out_gate=X.to("meta")),
    r"packed .* even last axis, got \[2, 5, 3\]": lambda k: k.swiglu(X[..., :3]),
    "packed must be a tensor, got list": lambda k: k.swiglu([1.0, 2.0]),
    "dim must name one of the 3 axes of x, got 3": lambda k: k.softmax(X, 3),
    r"mask must broadcast to \[2, 5, 4\], got \[2, 5\]": lambda k: k.softmax(X, mask=X[..., 0]),
    "causal=True": lambda k: k.log_softmax(X[0, 0], causal=True),
    "target must have dtype": lambda k: k.cross_entropy(X, X[..., 0]),
    "reduction must be one of .* got 'avg'": lambda k: k.cross_entropy(X, TARGET, reduction="avg"),
    "label_smoothing .* got 2": lambda k: k.cross_entropy(X, TARGET, label_smoothing=2),
    r"weight must have shape \[4, 4\], got \[4, 5\]": lambda k: k.linear_cross_entropy(
        X, X[0].T, TARGET
    ),
    "weight must have the dtype of x": lambda k: k.linear_cross_entropy(X, X[0].half(), TARGET),
    "chunk_size .* got 0": lambda k: k.mean_pool(X, 0),
    "x .* with cu_seqlens": lambda k: k.mean_pool(X, cu_seqlens=indices(0, 5)),
    "cu_seqlens must rise within 0 to 5": lambda k: k.mean_pool(X[:1], 2, cu_seqlens=indices(0, 9)),
    "lengths must have shape": lambda k: k.segment_mean(X, TARGET, TARGET[:, :1]),
    r"q must have shape \[batch, time, heads, dim\]": lambda k: k.pooled_attention(X, X, X),
    r"k must have shape \[2, 5, 1, 4\]": lambda k: k.pooled_attention(HEADS, HEADS[:1], HEADS),
    "v must have the dtype of q": lambda k: k.pooled_attention(HEADS, HEADS, HEADS.half()),
    r"resets must have shape \[2, 5\]": lambda k: attend(k, resets=TARGET.T.bool()),
    "chunk_size must be an integer of at least 1, got 2.0": lambda k: attend(k, chunk_size=2.0),
    "local .* at least 1, got 0": lambda k: attend(k, local=0),
    "top .* at least 0, got -1": lambda k: attend(k, top=-1),
    "window .* at least 1, got 0": lambda k: attend(k, window=0),
    r"q must have shape \[batch, time, dim\]": lambda k: point(k, q=HEADS),
    r"k must have shape \[2, 5, 4\], got \[2, 4, 4\]": lambda k: point(k, k=X[:, 1:]),
    "k must have the dtype of q": lambda k: point(k, k=X.half()),
    "tokens must have dtype": lambda k: point(k, tokens=TARGET.float()),
    r"targets must have shape \[2, 5\]": lambda k: point(k, targets=TARGET[:, 1:]),
    "reach must be a positive integer or None, got 0": lambda k: point(k, reach=0),
    "residual must have shape": lambda k: k.add_rms_norm(X, X[0], X[0, 0]),
}


def attend(backend, **options):
    return backend.pooled_attention(HEADS, HEADS, HEADS, **options)


def point(backend, /, **changes):
    arguments = {"q": X, "k": X, "tokens": TARGET, "targets": TARGET}
    return backend.pointer_logsumexp(**arguments | changes)


@pytest.mark.parametrize("message", REFUSALS)
def test_refusal_names_the_argument(backend, message):
    with pytest.raises((TypeError, ValueError), match=message):
        REFUSALS[message](backend)


@pytest.mark.parametrize("shape", [(0, 5, 4), (2, 0, 4), (2, 5, 0)], ids=str)
def test_empty_tensors_give_what_eager_gives(shape):
    x, target = randn(*shape), TARGET[: shape[0], : shape[1]]
    chunks = {"resets": target.bool(), "chunk_size": 2, "local": 1}
    scalars = {"log_scale": randn(1), "gate_bias": randn(1)}
    calls = [
        ("linear_scan", {"a": x, "b": x}),
        ("gated_scan", {"gate": x, "value": x, "logits": True, "gate_bias": randn(shape[2])}),
        ("swiglu", {"packed": x}),
        ("softmax", {"x": x, "causal": True}),
        ("log_softmax", {"x": x, "dim": 1}),
        ("cross_entropy", {"logits": randn(*shape[:2], 3), "target": target}),
        ("linear_cross_entropy", {"x": x, "weight": randn(3, shape[2]), "target": target}),
        ("mean_pool", {"x": x}),
        ("mean_pool", {"x": x, "chunk_size": 2}),
        ("segment_mean", {"x": x, "starts": target, "lengths": target}),
        ("pooled_attention", dict.fromkeys("qkv", x[:, :, None]) | chunks),
        ("pooled_attention", dict.fromkeys("qkv", x[..., None]) | chunks),
        ("pointer_logsumexp", {"q": x, "k": x, "tokens": target, "targets": target}),
        ("pointer_norm", {"packed": randn(*shape[:2], 13), "dim": 4, "pairs": 1} | scalars),
        (
            "mixture_loss",
            {"x": x, "weight": randn(3, shape[2]), "target": target, "other": randn(*shape[:2])},
        ),
        ("add_rms_norm", {"x": x, "residual": x, "weight": randn(shape[2])}),
    ]
    for name, arguments in calls:

        def differentiable(backend, name=name, arguments=arguments):
            def call(**inputs):
                y = getattr(backend, name)(**inputs)
                return y[0] if isinstance(y, tuple) else y

            return evaluate(call, arguments)

        torch.testing.assert_close(differentiable(fused), differentiable(eager), msg=name)


def test_norm_keeps_an_fp32_residual_stream(backend):
    x = randn(3, 8, dtype=torch.bfloat16)
    got = evaluate(backend.add_rms_norm, {"x": x, "residual": randn(3, 8), "weight": randn(8)})
    assert [each.dtype for each in got.values()] == [
        x.dtype,
        torch.float32,
        x.dtype,
        *[torch.float32] * 2,
    ]


def test_selection_takes_each_op_from_its_backend():
    ops = kernels.select("fused", loss="eager")
    assert ops.linear_cross_entropy is eager.linear_cross_entropy
    assert ops.segment_mean is fused.segment_mean
    with pytest.raises(ValueError, match="unknown op 'lose'"):
        kernels.select("fused", lose="eager")
    with pytest.raises(ValueError, match="scan must be 'fused' or 'eager', got 'fast'"):
        kernels.select(scan="fast")
