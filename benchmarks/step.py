"""Whole training steps in a bare loop, ours beside other models of the same sizes.

    python benchmarks/step.py experiment=gpt2 optimizer=adamw architecture=transformer

Needs a GPU and `pip install -e '.[peers]'`. Every model trains on random tokens with fp32 weights
under bf16 autocast and our fused clipping and AdamW, and with `cuda_graphs` as a graph.
`MODELS=a,b` in the environment picks rows.
"""

import gc
import itertools
import os
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformer import Transformer

from gatefuse.kernels import select
from gatefuse.models import LanguageModel, ModelConfig
from gatefuse.models.cuda_graph import graphed_backward
from gatefuse.recipes import cli
from gatefuse.recipes.base import atomic, machine
from gatefuse.recipes.base.errors import UserError, reason
from gatefuse.recipes.base.ownership import claim
from gatefuse.recipes.base.terminal import say
from gatefuse.recipes.config.settings import Settings
from gatefuse.recipes.reporting.tables import ABSENT, Table, number, show
from gatefuse.recipes.training.optimizer import build_optimizers, norm_and_clip
from gatefuse.recipes.training.timing import Timestamp, after_warmup

VOCAB_SIZE = 50304
Built = tuple[nn.Module, Callable[[Tensor, Tensor], Tensor]]


def ours(config: ModelConfig, backend: str, compiled: bool) -> Built:
    model = LanguageModel(config, VOCAB_SIZE, ops=select(backend))
    if compiled:
        model.compile_layers()
    return model, lambda tokens, targets: model.loss(tokens, targets, tokens == 0)


def transformer(config: ModelConfig) -> Built:
    model = Transformer(config, VOCAB_SIZE)
    return model, model.loss


def hgrn(config: ModelConfig) -> Built:
    from fla.models import HGRNConfig, HGRNForCausalLM

    sizes = HGRNConfig(
        attn_mode="chunk",
        hidden_size=config.width,
        num_hidden_layers=config.layers,
        intermediate_size=config.mlp_width,
        vocab_size=VOCAB_SIZE,
        use_cache=False,
    )
    model = HGRNForCausalLM(sizes)
    model.lm_head.weight = model.get_input_embeddings().weight
    return model, lambda tokens, targets: model(input_ids=tokens, labels=tokens).loss


MODELS: dict[str, Callable[[ModelConfig], Built]] = {
    "fused": lambda config: ours(config, "fused", False),
    "eager+compile": lambda config: ours(config, "eager", True),
    "eager": lambda config: ours(config, "eager", False),
    "Transformer": transformer,
    "HGRN": hgrn,
}


def measure(name: str, settings: Settings) -> dict[str, Any]:
    device, train = torch.device("cuda"), settings.train
    torch.manual_seed(settings.seed)
    torch.cuda.reset_peak_memory_stats()
    with device:
        model, loss_of = MODELS[name](settings.model)
    optimizers = build_optimizers(model, settings.optimizer, select("fused"), settings.cuda_graphs)

    def backward(batch: Tensor) -> Tensor:
        with torch.autocast("cuda", torch.bfloat16):
            loss = loss_of(batch[0], batch[1])
        loss.backward()
        return loss.detach()

    def draw() -> Tensor:
        return torch.randint(VOCAB_SIZE, (2, train.batch_size, train.seq_len), device=device)

    step = graphed_backward(backward, model, draw()) if settings.cuda_graphs else backward
    marks = [Timestamp(device)]
    for _ in range(settings.ablate.timing_steps):
        loss = step(draw())
        _, clip = norm_and_clip(model, 1.0)
        for optimizer in optimizers:
            optimizer.step(clip)
        if not settings.cuda_graphs:
            model.zero_grad()
        marks.append(Timestamp(device))
    seconds = [end.seconds_since(start) for start, end in itertools.pairwise(marks)]
    tokens = train.batch_size * train.seq_len
    return {
        "status": "ok" if loss.isfinite() else "not finite",
        "parameters": sum(weight.numel() for weight in model.parameters()),
        "tokens_per_second": tokens / statistics.median(after_warmup(seconds)),
        "peak_memory_bytes": torch.cuda.max_memory_allocated(),
    }


def run(settings: Settings) -> None:
    if settings.trainer.accelerator != "gpu":
        raise UserError("this comparison needs a GPU")
    if settings.optimizer.name != "adamw":  # Muon would not find the peers' matrices
        raise UserError("this comparison trains with AdamW: give optimizer=adamw")
    device, results = torch.cuda.get_device_name(), dict[str, Any]()
    facts = {"format_version": 1, "device": device, "versions": machine.versions()}
    folder = atomic.make_folder(Path(str(settings.run_dir)), "run_dir")
    for name in os.environ.get("MODELS", ",".join(MODELS)).split(","):
        try:
            results[name] = measure(name, settings)
        except Exception as error:  # a peer's failure must not end the others' turn
            status = "missing" if isinstance(error, ModuleNotFoundError) else "failed"
            results[name] = {"status": f"{status}: {reason(error)[:80]}"}
        say(f"{name}: {results[name]['status']}")
        atomic.write_json(claim(folder, "step.json"), facts | {"models": results})
        gc.collect()
        torch.cuda.empty_cache()

    fused = results.get("fused", {}).get("tokens_per_second")
    rows = [
        [name, result["status"], ABSENT, ABSENT, ABSENT]
        if result["status"] != "ok"
        else [
            name,
            number(result["tokens_per_second"], "{:,.0f}"),
            number(fused, "{:.2f}×", result["tokens_per_second"]),
            number(result["peak_memory_bytes"], "{:.1f}", 2**30),
            number(result["parameters"], "{:.0f}M", 1e6),
        ]
        for name, result in results.items()
    ]
    show(Table(device, ("Model", "Tokens/s", "Fused is", "Peak GiB", "Parameters"), rows))


if __name__ == "__main__":
    cli.main(run)
