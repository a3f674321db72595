"""The saved wandb workspace: panels to watch a run by, and the history of ablations.

Bars are grouped by `series`: workload, GPU and commit.
"""

import contextlib
from typing import Any

import wandb
from wandb_workspaces.reports.v2 import BarPlot, Config, LinePlot, MediaBrowser
from wandb_workspaces.workspaces import Section, Workspace

from ...reporting.tracking import SAMPLE
from .publishing import METRICS

VIEW = "nw-gatefuse-v"
TRAINING = {  # by step
    "Loss: sampled softmax, full softmax and validation": [
        "train/sampled_loss",
        "train/loss",
        "val/loss",
    ],
    "Learning rate": ["train/lr"],
    "Gradient norm": ["train/grad_norm"],
    "Tokens per second": ["perf/tokens_per_second"],
    "MFU": ["perf/mfu"],
}
LINES = {
    "Training loss": ("step", "train/loss"),
    "Training loss by wall time": ("perf/train_seconds", "train/loss"),
    "Training loss with a sampled softmax": ("step", "train/sampled_loss"),
    "Validation loss": ("step", "val/loss"),
}


def save_workspace(entity: str | None, project: str) -> str:
    """Returns its address. A later save finds the view by its fixed name, and updates it."""
    workspace = build_workspace(entity or str(wandb.Api().default_entity), project)
    workspace._internal_name = VIEW  # the library offers no public way to choose it
    with contextlib.suppress(ValueError):  # there is none yet
        workspace._internal_id = Workspace.from_url(workspace.url)._internal_id
    return str(workspace.save().url)


def build_workspace(entity: str, project: str) -> Workspace:
    series = Config("series")
    bars: list[Any] = [BarPlot(title="Parity passed", metrics=["parity/passed"], groupby=series)]
    for prefix, (_, title, names) in METRICS.items():
        metrics: list[Any] = [f"{prefix}/{name}" for name in names]
        bars.append(BarPlot(title=title, metrics=metrics, groupby=series))
    lines: list[Any] = [LinePlot(title=title, x=x, y=[y]) for title, (x, y) in LINES.items()]
    training: list[Any] = [LinePlot(title=title, x="step", y=[*y]) for title, y in TRAINING.items()]
    training.append(MediaBrowser(title="Samples of text", media_keys=[SAMPLE]))
    sections = [
        Section(name="Training", panels=training, is_open=True),
        Section(name="By commit", panels=bars, is_open=True),
        Section(name="Loss overlay", panels=lines, is_open=True),
    ]
    return Workspace(entity=entity, project=project, name="gatefuse", sections=sections)
