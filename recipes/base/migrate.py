"""Upgrades what an earlier release stored to the current format, as it is read.

This is the only module that knows of a release. Release 1 is commit 8d6cd0c, and release 2 is
6de7786. The tables are literal, so that no change of a default can reach them. An export holds a
copy of this module, so it imports nothing of gatefuse that an export lacks.
"""

import contextlib
import json
import pickletools
import re
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .errors import UserError

Record = dict[str, Any]

# What a run did that was stored before a key existed. A key that is not listed here takes its
# default, so list it when that default is not what older runs did.
ABSENT_SETTINGS: dict[str, Record] = {
    "kernels": {"optimizer": "eager"},
    "model": {
        "mixers": ["recurrence"],
        "mixer_options": {},
        "mlps": ["swiglu"],
        "mlp_options": {},
        "attention_window": 256,
        "attention_scale": 1.0,
        "pooled_kind": "means",
        "pooled_local": 256,
        "pooled_top": 4,
        "embedding_norm": False,
        "zero_init": False,
        "signed_norm": False,
        "pointer_reach": 0,
        "pointer_rope": True,
        "output_gate": "silu",
        "time_constants": [2.0, 256.0],
        "state_shift": False,
        "token_shift": False,
        "query_heads": 0,
        "kv_heads": 0,
        "rope_theta": 10000.0,
        "rope_scaling": {},
        "qkv_bias": False,
        "out_bias": False,
        "qk_norm": False,
        "norm_eps": 1e-6,
        "tied_head": True,
    },
    "data": {"split": "position", "read": "all"},
    "optimizer": {
        "matrix_lr_scale": 3.33,
        "vector_lr_scale": 1.67,
        "options": {},
        "newton_schulz": "jordan5",
    },
    "train": {
        "min_steps": None,
        "validations": None,
        "keep_best": False,
        "final_model": "last",
        "validation_unit": "tokens",
        "validation_part": "start",
        "sampled_classes": None,
        "reduce_in_fp32": True,
    },
    "finetune": {
        "task": "classify",
        "label_smoothing": 0.0,
        "token_dropout": 0.0,
        "keep_first_token": False,
        "adversarial": 0.0,
    },
}
# Release 1's options, by the values that tell them apart.
OPTIONS: dict[str, dict[str, Record]] = {
    "model": {
        "tiny": {"width": 32, "layers": 2, "mlp_width": 64, "pooled_every": 2, "pooled_window": 4},
        "mini": {"width": 384, "layers": 6, "mlp_width": 1024, "pooled_every": 3},
        "small": {"width": 768, "layers": 12, "mlp_width": 2048, "pooled_every": 4},
        "medium": {"width": 1024, "layers": 24, "mlp_width": 2816, "pooled_every": 4},
    },
    "optimizer": {"adamw": {"name": "adamw"}, "muon": {"name": "muon"}},
    "tokenizer": {
        "bytes": {"kind": "bytes"},
        "bpe": {"kind": "bpe"},
        "pretrained": {"kind": "pretrained"},
        "gpt2": {"kind": "pretrained", "name": "openai-community/gpt2"},
    },
    "data": {
        "stdlib": {"source": "stdlib"},
        "files": {"source": "files"},
        "hub": {"source": "hub"},
        "fineweb_edu": {"source": "hub", "name": "HuggingFaceFW/fineweb-edu"},
        "tinystories": {"source": "hub", "name": "roneneldan/TinyStories"},
        "wikitext103": {"source": "hub", "name": "Salesforce/wikitext"},
    },
}
# Release 1 kept no list of its files. Each recipe left one file that shows what else it wrote.
FILES_BESIDE = {
    ".run_id": [
        *("config.yaml", "metrics.jsonl", "resumes.jsonl", "summary.json", "model", "trace.json"),
        *("confusion.png", "results.json", "report.html", "throughput.png", "arms"),
    ],
    "evaluation.json": ["loss_by_position.png", "confusion.png"],
    "bench.json": ["bench.md", "bench.html", "share_of_floor.png"],
    "predictions.jsonl": [],
    "generations.jsonl": [],
    "dashboard.html": [],
    "step.json": [],
}
SIGNATURE = rb'[0-9a-f]{12}$|\{\s*"format_version"|<!doctype html>.*<title>The fused arm from'


def upgraded(kind: str, stored: Record) -> Record:
    """The content of a file of one of the kinds in `formats.VERSIONS`."""
    upgrades = {"model": _model, "checkpoint": _checkpoint, "results": _results}
    return upgrades[kind](stored) if kind in upgrades else stored


def settings(stored: Record) -> Record:
    """A run's `config.yaml`, or the settings in a checkpoint."""
    filled = _filled_sections(stored, *ABSENT_SETTINGS)
    if "kernels" in filled:  # a switch that the run had no use for follows its `kernels=`
        filled["kernels"].setdefault("pointer", filled["kernels"].get("default"))
    return {"architecture": "means"} | stored | filled


def _filled_sections(stored: Record, *names: str) -> Record:
    present = [name for name in names if isinstance(stored.get(name), dict)]
    return {name: ABSENT_SETTINGS[name] | stored[name] for name in present}


def overrides(stored: Record, default_cache_dir: str) -> list[str]:
    """For a run with no `command.json`: the overrides that its settings show it to have had."""
    found = []
    for group, options in OPTIONS.items():
        matches = {
            option: sum(stored[group][key] == value for key, value in values.items())
            for option, values in options.items()
        }
        found.append(f"{group}={max(matches, key=matches.__getitem__)}")

    trainer, kernels = stored["trainer"], stored["kernels"]
    on_gpu = trainer["accelerator"] == "gpu"
    stored_and_automatic = {
        **{f"kernels.{op}": (backend, kernels["default"]) for op, backend in kernels.items()},
        "kernels.default": (kernels["default"], "fused" if on_gpu else "eager"),
        "precision": (stored["precision"], "bf16" if on_gpu else "fp32"),
        "train.micro_batch_size": (stored["train"]["micro_batch_size"], None),
        "trainer.strategy": (trainer["strategy"], "auto"),
        "cache_dir": (stored["cache_dir"], default_cache_dir),
    }
    if trainer["num_nodes"] == 1:  # or else torchrun has set it
        stored_and_automatic["trainer.devices"] = (trainer["devices"], 1)
    for key, (value, automatic) in stored_and_automatic.items():
        if value != automatic:
            found.append(f"{key}={json.dumps(value, ensure_ascii=False)}")
    return found


def metrics_row(row: Record) -> Record:
    """Release 1 had only the clock that includes compilation."""
    if "perf/train_seconds" not in row:
        return row
    return {"perf/steady_seconds": row["perf/train_seconds"]} | row


def _task(stored: Record) -> Record:
    name = stored.get("task") or ("classify" if stored.get("labels") else "pretrain")
    return {"labels": [], "pairs": False, "scale": [0.0, 1.0]} | stored | {"task": name}


def _model(stored: Record) -> Record:
    if stored["format_version"] >= 3:
        return stored
    stored = {"architecture": "means"} | _task(stored) | _filled_sections(stored, "model")
    stored.pop("kernels", None)  # release 1's `save_pretrained` stored them
    return stored | {"format_version": 3}


def _checkpoint(stored: Record) -> Record:
    """`with_vocabulary` and `for_model` finish this, since they need more than the file."""
    if stored["format_version"] >= 3:
        return stored
    stored = {"tokenizer": None, "best": None, "fp8": None} | _task(stored)
    stored |= {"plugins": None, "patches": [], "source_digests": ["earlier"]}  # not recorded
    stored["settings"] = settings(stored["settings"])
    if stored["format_version"] == 1:
        train, figures = stored["settings"]["train"], stored["metrics"]["figures"]
        tokens = figures["steps"] * train["batch_size"] * train["seq_len"]
        throughput = figures["tokens_per_second"]
        seconds = tokens / throughput if throughput else 0.0
        stored["metrics"]["perf/steady_seconds"] = figures["steady_seconds"] = seconds
    return stored


def _results(stored: Record) -> Record:
    """An ablation's workload left out the keys that were at release 1's behaviour."""
    workload = stored.get("workload")
    if not isinstance(workload, dict):
        return stored
    filled = _filled_sections(workload, "model", "optimizer", "finetune")
    return stored | {"workload": workload | filled}


def with_vocabulary(
    checkpoint: Record,
    path: Path,
    open_model: Callable[[Any], Any],
    read_corpus: Callable[[Record], Any],
    byte_tokenizer: Callable[[], Any],
) -> Record:
    """Release 1 stored no tokenizer or labels, so they come from the run's model or its data."""
    if checkpoint["tokenizer"] is not None:
        return checkpoint
    used = checkpoint["settings"]
    run = path.absolute().parents[1] if path.is_file() else path
    try:
        if (run / "model/config.json").exists() and (run / "checkpoints").exists():
            finished = open_model(run / "model")
            tokenizer, labels = finished.tokenizer, finished.task.labels
        elif used["recipe"] == "pretrain" and used["checkpoint"]:
            tokenizer, labels = open_model(used["checkpoint"]).tokenizer, []
        elif used["recipe"] == "pretrain" and used["tokenizer"]["kind"] == "bytes":
            tokenizer, labels = byte_tokenizer(), []
        else:
            corpus = read_corpus(used)
            if corpus.fingerprint != checkpoint["data_fingerprint"]:
                raise UserError(f"{corpus.name} has changed")
            tokenizer, labels = corpus.tokenizer, sorted(corpus.train.label_names)
    except UserError as error:
        raise UserError(
            f"{path} is of an early format, so its tokenizer and labels must be rebuilt from the "
            f"data that it was trained on, but {error}. Put that back, or give a model folder"
        ) from None
    task = "classify" if labels else "pretrain"
    return checkpoint | {"tokenizer": tokenizer.to_json(), "labels": labels, "task": task}


def for_model(checkpoint: Record, model: Any) -> Record:
    """Optimiser state and fp8 scales were stored by position, and `model` says of what.

    The roles are those that give each weight the optimiser and the options that it had.
    """
    if checkpoint["format_version"] >= 3:
        return checkpoint
    stored_order = [name.removeprefix("model.") for name in checkpoint["state_dict"]]
    weights = dict(model.named_parameters())
    roles = {}
    for name in stored_order:
        if name in weights and weights[name].requires_grad:
            roles[name] = _role(name, weights[name].ndim)

    has_muon = checkpoint["settings"]["optimizer"]["name"] != "adamw"
    in_muon = [name for name in roles if has_muon and roles[name] == "matrix"]
    vectors = [name for name in roles if roles[name] == "vector"]
    in_adamw = [name for name in roles if name not in (*in_muon, *vectors)] + vectors
    state: Record = {}
    for names, optimizer in zip([in_adamw, in_muon], checkpoint["optimizer_states"], strict=False):
        state |= {names[index]: own for index, own in optimizer["state"].items()}

    fp8 = checkpoint["fp8"]
    if fp8:
        peaks = _fp8_peaks(fp8["expected"].tolist(), stored_order, model)
        fp8 = {"peaks": peaks, "overflows": int(fp8["overflows"]), "kernels": fp8["kernels"]}
    return checkpoint | {"roles": roles, "optimizer": {"state": state, "rest": {}}, "fp8": fp8}


def why_tokens_may_differ(checkpoint: Record) -> str:
    """To follow the refusal of a resume."""
    if checkpoint["format_version"] >= 3:
        return ""
    return (
        ". If the data has not changed, the gatefuse that began this run misread it: it dropped "
        "parts of some conversations and tables, and took other tools' files for shards. "
        "CHANGELOG.md lists the cases"
    )


def _role(name: str, axes: int) -> str:
    if axes <= 1:
        return "vector"
    if name.startswith("blocks."):
        return "matrix" if axes == 2 else "table"
    return name.removesuffix(".weight")  # embedding or head


def _fp8_peaks(expected: list[float], stored_order: list[str], model: Any) -> Record:
    """Three for each linear layer of a built-in class, one after each MLP, then the head's."""
    peaks: Record = {}
    remaining = iter(expected)

    def of_matmul() -> Record:
        own = {field: next(remaining) for field in ("input", "weight", "gradient")}
        return own | {"output": 0.0}

    for name in stored_order:
        match = re.fullmatch(r"(blocks\.\d+\.\w+)\.(\w+)\.weight", name)
        if not match:
            continue
        layer = model.get_submodule(match[1])
        ours = {c.__name__ for c in type(layer).__mro__ if c.__module__.startswith("gatefuse.")}
        is_linear = type(getattr(layer, match[2])).__name__ == "Linear"
        is_mlp = match[1].endswith(".mlp")
        if is_linear and (is_mlp or ours & {"Recurrence", "Heads", "PooledHeads"}):
            peaks[f"{match[1]}.{match[2]}"] = of_matmul()
        if is_mlp and match[2] == "down":
            peaks[f"{match[1]}.up"]["output"] = next(remaining)
    if "head.weight" not in stored_order:
        peaks["cross_entropy"] = of_matmul()
    return peaks


def files_of_unlisted_folder(folder: Path) -> set[str]:
    """What release 1 wrote in `folder`. In any other folder that has no list, nothing."""
    signed = [name for name in FILES_BESIDE if _is_signed(folder / name)]
    names = {each for name in signed for each in (name, *FILES_BESIDE[name])}
    if ".run_id" in signed:
        for path in (folder / "checkpoints").glob("step-*.ckpt"):
            if path.name == _name_for_step(path):
                names.add(f"checkpoints/{path.name}")
    return {name for name in names if (folder / name).exists()}


def _is_signed(path: Path) -> bool:
    with contextlib.suppress(OSError), path.open("rb") as stream:
        return re.match(SIGNATURE, stream.read(256)) is not None
    return False


def _name_for_step(checkpoint: Path) -> str | None:
    """Release 1's name for the step that a checkpoint holds, read without unpickling it."""
    with contextlib.suppress(Exception), zipfile.ZipFile(checkpoint) as archive:  # any damage
        (index,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
        operations = pickletools.genops(archive.read(index))
        values = [value for operation, value, _ in operations if "PUT" not in operation.name]
        return f"step-{values[values.index('global_step') + 1]:09d}.ckpt"
    return None
