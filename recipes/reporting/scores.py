"""The figures of a run or an evaluation as tables and plots."""

from collections import Counter
from pathlib import Path
from typing import Any

from ..base.formats import Record
from ..base.ownership import claim
from ..config.settings import Settings
from . import plots
from .tables import Column, Table, number, show, tabulate
from .tracking import Tracker

STEPS = Column("steps", "Steps")
VAL_LOSS = Column("val_loss", "Val loss", "{:.4f}")
THROUGHPUT = Column("tokens_per_second", "Tokens/s")
MFU = Column("mfu", "MFU", "{:.1%}")
PEAK_MEMORY = Column("peak_memory_bytes", "Peak GiB", "{:.2f}", 2**30)
TRAIN_LOSS = Column("train_loss", "Train loss", "{:.4f}")
SAMPLED_LOSS = Column("train_sampled_loss", "Sampled loss", "{:.4f}")
SCORES = (
    Column("val_perplexity", "Perplexity", "{:.2f}"),
    Column("val_bits_per_byte", "Bits/byte", "{:.4f}"),
    Column("val_accuracy", "Accuracy", "{:.2%}"),
    Column("val_micro_f1", "Micro F1", "{:.4f}"),
    Column("val_macro_f1", "Macro F1", "{:.4f}"),
    Column("val_rmse", "RMSE", "{:.4g}"),
    Column("val_spearman", "Spearman", "{:.4f}"),
)
SUMMARY = (STEPS, TRAIN_LOSS, SAMPLED_LOSS, VAL_LOSS, *SCORES, THROUGHPUT, MFU, PEAK_MEMORY)
BUCKET_LOSS = Column("loss", "Loss", "{:.4f}")
MAX_PLOTTED_LABELS = 100


def scores_table(figures: Record) -> Table:
    sources = figures.get("val_loss_by_source") or {}
    notes = [f"Val loss on {name}: {number(loss, '{:.4f}')}" for name, loss in sources.items()]
    if step := figures.get("best_step"):
        notes.append(f"The model and its scores are those of step {step:,}, the best validation.")
    return tabulate("Summary", [figures], SUMMARY, notes)


def report_benchmarks(results: Record, settings: Settings, folder: Path) -> None:
    """The scores of `evaluate.tasks`, in the terminal and in wandb."""
    figures = {column.key: results[column.key] for column in SUMMARY if column.key in results}
    rows = []
    for task, scores in results["tasks"].items():
        for name, score in scores.items():
            figures[f"tasks/{task}/{name}"] = score
            if "_stderr" not in name:
                metric, comma, answer_filter = name.partition(",")
                error = scores.get(f"{metric}_stderr{comma}{answer_filter}")
                rows.append((task, name, number(score, "{:.4f}"), number(error, "{:.4f}")))
    show(Table("lm-evaluation-harness", ("Task", "Metric", "Value", "Standard error"), rows))
    run: Record = {"name": folder.name, "job_type": "evaluate", "config": settings.as_dict()}
    with Tracker(settings.wandb, folder, **run) as tracker:
        tracker.summarise(figures)


def write_confusion(path: Path, confusion: list[list[Any]]) -> None:
    """`confusion` has rows of true label, predicted label and count."""
    counts = Counter({(true, predicted): count for true, predicted, count in confusion})
    totals = Counter(true for true, _ in counts.elements())
    mentions = Counter(label for pair in counts.elements() for label in pair)
    labels = sorted(label for label, _ in mentions.most_common(MAX_PLOTTED_LABELS))
    shares = [[counts[true, other] / max(totals[true], 1) for other in labels] for true in labels]

    part = f", of the {len(labels)} commonest labels" if len(mentions) > len(labels) else ""
    side = 4.5 + 0.11 * len(labels)
    plot = plots.Plot(f"Confusion{part}", side, side + 1)
    image = plot.axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    plot.figure.colorbar(image, shrink=0.6, label="share of the true label's documents")
    style: Record = {"parse_math": False, "fontsize": 9 if len(labels) < 30 else 6}
    names = [label[:40] for label in labels]
    plot.axes.set_xticks(range(len(labels)), names, rotation=90, **style)
    plot.axes.set_yticks(range(len(labels)), names, **style)
    plot.axes.set(xlabel="predicted", ylabel="true")
    plot.write_png(path)


def report_positions(buckets: list[Record], trained: int, folder: Path) -> None:
    note = f"The model was trained on sequences of {trained:,} tokens."
    _show_buckets("Loss by position", "Position", buckets, note)
    curve = [bucket["last"] for bucket in buckets], [bucket["loss"] for bucket in buckets]
    plot = plots.lines("Loss by position", "position in the document", "nats", {"mean loss": curve})
    plot.axes.set_xscale("log", base=2)
    plot.axes.axvline(trained, color=plots.GREY, linestyle=":", label="trained length")
    plot.axes.legend(frameon=False)
    plot.write_png(claim(folder, "loss_by_position.png"))


def report_recall(buckets: list[Record], folder: Path) -> None:
    if buckets:
        note = "On tokens that complete a rare bigram, by the distance to its previous occurrence."
        _show_buckets("Recall", "Distance", buckets, note)
        plot = plots.bars("Recall: loss by distance in tokens", _named(buckets), BUCKET_LOSS)
        plot.write_png(claim(folder, "recall.png"))


def _named(buckets: list[Record]) -> list[Record]:
    return [bucket | {"name": f"{bucket['first']}–{bucket['last']}"} for bucket in buckets]


def _show_buckets(title: str, heading: str, buckets: list[Record], note: str) -> None:
    columns = (Column("name", heading), Column("tokens", "Tokens"), BUCKET_LOSS)
    show(tabulate(title, _named(buckets), columns, [note]))
