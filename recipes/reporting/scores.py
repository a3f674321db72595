"""The figures of a run or an evaluation as tables and plots."""

from collections import Counter
from pathlib import Path
from typing import Any

from ..base.ownership import claim
from ..config.settings import Settings
from .tables import Table, number, show
from .tracking import Tracker

COLUMNS: dict[str, tuple[Any, ...]] = {  # by key: the heading, the format and any unit
    "steps": ("Steps", "{:.0f}"),
    "train_loss": ("Train loss", "{:.4f}"),
    "val_loss": ("Val loss", "{:.4f}"),
    "val_perplexity": ("Perplexity", "{:.2f}"),
    "val_bits_per_byte": ("Bits/byte", "{:.4f}"),
    "val_accuracy": ("Accuracy", "{:.2%}"),
    "val_micro_f1": ("Micro F1", "{:.4f}"),
    "val_macro_f1": ("Macro F1", "{:.4f}"),
    "val_rmse": ("RMSE", "{:.4g}"),
    "val_spearman": ("Spearman", "{:.4f}"),
    "tokens_per_second": ("Tokens/s", "{:,.0f}"),
    "mfu": ("MFU", "{:.1%}"),
    "peak_memory_bytes": ("Peak GiB", "{:.2f}", 2**30),
}
MAX_PLOTTED_LABELS = 100


def scores_table(figures: dict[str, Any]) -> Table:
    shown = {key: column for key, column in COLUMNS.items() if figures.get(key) is not None}
    cells = [number(figures[key], *form) for key, (_, *form) in shown.items()]
    sources = (figures.get("val_loss_by_source") or {}).items()
    notes = [f"Val loss on {name}: {number(loss, '{:.4f}')}" for name, loss in sources]
    if step := figures.get("best_step"):
        notes.append(f"The model and its scores are those of step {step:,}, the best validation.")
    return Table("Summary", [heading for heading, *_ in shown.values()], [cells], notes)


def report_benchmarks(results: dict[str, Any], settings: Settings, folder: Path) -> None:
    """The scores of `evaluate.tasks`, in the terminal and in wandb."""
    rows = []
    for task, scores in results["tasks"].items():
        for name in (name for name in scores if "_stderr" not in name):
            metric, comma, answer_filter = name.partition(",")
            error = scores.get(f"{metric}_stderr{comma}{answer_filter}")
            rows.append((task, name, number(scores[name], "{:.4f}"), number(error, "{:.4f}")))
    show(Table("lm-evaluation-harness", ("Task", "Metric", "Value", "Standard error"), rows))
    figures = {key: results[key] for key in COLUMNS if key in results} | {
        f"tasks/{task}/{name}": value
        for task, scores in results["tasks"].items()
        for name, value in scores.items()
    }
    run: dict[str, Any] = {
        "name": folder.name,
        "job_type": "evaluate",
        "config": settings.as_dict(),
    }
    with Tracker(settings.wandb, folder, **run) as tracker:
        tracker.summarise(figures)


def write_confusion(path: Path, confusion: list[list[Any]]) -> None:
    """`confusion` has rows of true label, predicted label and count."""
    from . import plots  # matplotlib is slow to import
    from .page import write_png

    counts = Counter({(true, predicted): count for true, predicted, count in confusion})
    totals, mentions = Counter[str](), Counter[str]()
    for (true, predicted), count in counts.items():
        totals[true] += count
        mentions.update([true, predicted] * count)
    labels = sorted(label for label, _ in mentions.most_common(MAX_PLOTTED_LABELS))
    shares = [[counts[a, b] / max(totals[a], 1) for b in labels] for a in labels]
    part = f", of the {len(labels)} commonest labels" * (len(mentions) > len(labels))
    side = 4.5 + 0.11 * len(labels)
    axes = plots.new_axes(f"Confusion{part}", side, side + 1)
    image = axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    axes.figure.colorbar(image, ax=axes, shrink=0.6, label="share of the true label's documents")
    style: dict[str, Any] = {"parse_math": False, "fontsize": 9 if len(labels) < 30 else 6}
    names = [label[:40] for label in labels]
    axes.set_xticks(range(len(labels)), names, rotation=90, **style)
    axes.set_yticks(range(len(labels)), names, **style)
    axes.set(xlabel="predicted", ylabel="true")
    write_png(path, axes)


def report_positions(buckets: list[dict[str, Any]], trained: int, folder: Path) -> None:
    from . import plots
    from .page import write_png

    rows = [(f"{b['first']}–{b['last']}", f"{b['tokens']:,}", f"{b['loss']:.4f}") for b in buckets]
    note = f"The model was trained on rows of {trained:,} tokens."
    show(Table("Loss by position", ("Position", "Tokens", "Loss"), rows, [note]))
    curve = {"mean loss": ([b["last"] for b in buckets], [b["loss"] for b in buckets])}
    axes = plots.lines("Loss by position", "tokens of the document read, up to", "nats", curve)
    axes.set_xscale("log", base=2)
    axes.axvline(trained, color=plots.GREY, linestyle=":", label="trained length")
    axes.legend(frameon=False)
    write_png(claim(folder, "loss_by_position.png"), axes)


def report_recall(buckets: list[dict[str, Any]], folder: Path) -> None:
    from . import plots
    from .page import write_png

    if buckets:
        bars = [(f"{b['first']}–{b['last']}", b["loss"], f"{b['loss']:.2f}") for b in buckets]
        rows = [
            (bar[0], f"{b['tokens']:,}", f"{b['loss']:.4f}")
            for bar, b in zip(bars, buckets, strict=True)
        ]
        note = "On tokens that end a rare bigram which their document had so many tokens earlier."
        show(Table("Recall", ("Distance", "Tokens", "Loss"), rows, [note]))
        write_png(
            claim(folder, "recall.png"),
            plots.bars("Recall: loss by distance in tokens", "nats", bars),
        )
