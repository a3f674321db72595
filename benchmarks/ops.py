"""`recipe=bench` with the kernels of other projects beside ours: `python benchmarks/ops.py`.

Needs `pip install -e '.[peers]'`. Each peer is imported when it is first called, so that one that
is missing or broken shows as such in its own rows. Where a peer wants other operands or another
layout, its name says whether making them is timed.
"""

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gatefuse.recipes import bench, cli
from gatefuse.recipes.base.errors import UserError
from gatefuse.recipes.config.settings import Settings
from gatefuse.recipes.folders import owning
from gatefuse.recipes.measuring.ops.harness import Implementation


def peer(module: str, name: str) -> Callable[..., Any]:
    return lambda *args, **kwargs: getattr(importlib.import_module(module), name)(*args, **kwargs)


liger = functools.partial(peer, "liger_kernel.transformers.functional")
accelerated_scan = peer("accelerated_scan.scalar", "scan")
chunk_hgrn = peer("fla.ops.hgrn", "chunk_hgrn")
recurrent_hgrn = peer("fla.ops.hgrn", "fused_recurrent_hgrn")


def time_last(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    return a.mT.contiguous(), b.mT.contiguous()


def gated(gate: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    return 1 - gate, gate * value


def log_decay_form(gate: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    return gate * value, torch.log1p(-gate.float()).to(gate.dtype)


def halves(packed: Tensor) -> tuple[Tensor, ...]:
    return tuple(half.contiguous() for half in packed.chunk(2, dim=-1))


@torch.compile(dynamic=False)
def gated_time_last(gate: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    return time_last(*gated(gate, value))


@torch.compile(dynamic=False)
def time_second(c: Tensor) -> Tensor:
    return c.mT.contiguous()


def fla_loss(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return peer("fla.modules", "FusedLinearCrossEntropyLoss")()(x, target, weight)


def fla_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    return peer("fla.modules.norm.layernorm", "rms_norm")(x, weight, None, residual, 1e-6, True)


PEERS = {
    "gated_scan": [
        Implementation(
            "accelerated-scan, with gating and transposes",
            lambda gate, value: time_second(accelerated_scan(*gated_time_last(gate, value))),
        ),
        Implementation(
            "accelerated-scan, bare",
            lambda a, b: accelerated_scan(a, b).mT,
            lambda gate, value: time_last(*gated(gate, value)),
        ),
        Implementation("fla chunked, bare", chunk_hgrn, log_decay_form),
        Implementation("fla recurrent, bare", recurrent_hgrn, log_decay_form),
    ],
    "swiglu": [
        Implementation("Liger, unpacked", liger("liger_swiglu"), halves),
        Implementation("fla, unpacked", peer("fla.modules.activations", "swiglu"), halves),
    ],
    "softmax": [Implementation("Liger", liger("liger_softmax"))],
    "cross_entropy": [Implementation("Liger", liger("liger_cross_entropy"))],
    "linear_cross_entropy": [
        Implementation("Liger", liger("liger_fused_linear_cross_entropy")),
        Implementation("cut-cross-entropy", peer("cut_cross_entropy", "linear_cross_entropy")),
        Implementation("fla", fla_loss),
    ],
    "mean_pool": [Implementation("fla", peer("fla.ops.utils.pooling", "mean_pooling"))],
    "add_rms_norm": [
        Implementation("Liger", functools.partial(liger("liger_fused_add_rms_norm"), eps=1e-6)),
        Implementation("fla", fla_norm),
    ],
}


def run(settings: Settings) -> None:
    if settings.trainer.accelerator != "gpu":
        raise UserError("this comparison needs a GPU")
    with owning.for_job(settings):
        bench.run(settings, PEERS)


if __name__ == "__main__":
    sys.argv.insert(1, "recipe=bench")
    cli.main(run)
