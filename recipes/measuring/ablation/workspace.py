"""The saved wandb workspace. Bars are grouped by `series`: workload, card and commit."""

import contextlib
from typing import Any

import wandb_workspaces.reports.v2 as panels
import wandb_workspaces.workspaces as workspaces

from .arms import CANDIDATE, COMPILED_REFERENCE, OPS, REFERENCE

VIEW = "nw-gatefuse-v"
ARMS = (REFERENCE, COMPILED_REFERENCE, CANDIDATE, f"{CANDIDATE}+compile")
BARS = {
    "Speedup by commit": {
        "Over eager": [f"speedup/{arm}" for arm in ARMS[1:]],
        "Over compiled eager": [f"speedup_over_compiled/{arm}" for arm in ARMS[2:]],
        "Parity passed": ["parity/passed"],
    },
    "Throughput and memory": {
        "Tokens a second": [f"tokens_per_second/{arm}" for arm in ARMS],
        "Peak GiB": [f"peak_memory_gib/{arm}" for arm in ARMS],
    },
    "What each kernel saves": {
        "ms a step": [f"saved_ms/{op}" for op in OPS],
        "Peak GiB": [f"saved_gib/{op}" for op in OPS],
    },
}
LINES = {
    "Training loss": ("step", "train/loss"),
    "Training loss by wall time": ("perf/train_seconds", "train/loss"),
    "Validation loss": ("step", "val/loss"),
    "Tokens a second": ("step", "perf/tokens_per_second"),
}


def save_workspace(entity: str, project: str) -> str:
    """Returns its address. A later save finds the view by its fixed name, and updates it."""
    workspace = build_workspace(entity, project)
    workspace._internal_name = VIEW  # the library offers no public way to choose it
    with contextlib.suppress(ValueError):  # there is none yet
        workspace._internal_id = workspaces.Workspace.from_url(workspace.url)._internal_id
    return str(workspace.save().url)


def build_workspace(entity: str, project: str) -> workspaces.Workspace:
    series = panels.Config("series")
    sections: dict[str, list[Any]] = {
        name: [
            panels.BarPlot(title=title, metrics=[*names], groupby=series)
            for title, names in charts.items()
        ]
        for name, charts in BARS.items()
    }
    sections["Loss overlay"] = [
        panels.LinePlot(title=title, x=x, y=[y]) for title, (x, y) in LINES.items()
    ]
    return workspaces.Workspace(
        entity=entity,
        project=project,
        name="Fused against eager",
        sections=[
            workspaces.Section(name=name, panels=charts, is_open=True)
            for name, charts in sections.items()
        ],
    )
