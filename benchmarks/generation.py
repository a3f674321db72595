"""Generation speed by batch size, and its time and memory by the length of the context.

    python benchmarks/generation.py checkpoint=runs/NAME

Prompts are random tokens, and every row takes `generate.max_new_tokens` greedy steps.
"""

import statistics
import sys
import time

import numpy as np
import torch

from gatefuse.models.sampling import Sampling
from gatefuse.recipes import cli
from gatefuse.recipes.config.settings import Settings
from gatefuse.recipes.folders.model import StoredModel
from gatefuse.recipes.inference.loading import load_for
from gatefuse.recipes.reporting.tables import Table, number, show
from gatefuse.recipes.tasks.objective import Objective
from gatefuse.recipes.training import hardware
from gatefuse.recipes.training.timing import after_warmup

CASES = [(64, 128), (1, 128), (1, 1024), (1, 8192), (1, 65536)]  # batch and context


def measure(objective: Objective, batch: int, context: int, tokens: int) -> list[str]:
    prompts = np.random.default_rng(0).integers(256, size=(batch, context))
    prompts += prompts == objective.end_of_text  # which would end the context
    steps = objective.decoder.continuations(list(prompts), Sampling(0, None, None), seed=0)
    next(steps)  # reads the prompts
    if objective.device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    times = []
    for _ in range(tokens + 1):
        start = time.perf_counter()
        next(steps)
        times.append(time.perf_counter() - start)
    seconds = statistics.median(after_warmup(times))
    memory = number(hardware.peak_memory(objective.device), "{:,.0f}", 2**20)
    return [str(batch), f"{context:,}", f"{1e3 * seconds:.2f}", f"{batch / seconds:,.0f}", memory]


def run(settings: Settings) -> None:
    objective = load_for(settings, StoredModel.open(str(settings.checkpoint))).objective
    rows = [measure(objective, *case, settings.generate.max_new_tokens) for case in CASES]
    header = ("Batch", "Context", "ms a step", "Tokens/s", "Peak MiB")
    show(Table(hardware.device_name(objective.device), header, rows))


if __name__ == "__main__":
    sys.argv.insert(1, "recipe=generate")
    cli.main(run)
