"""An export: a folder for transformers alone, with a model card.

A model that one of transformers' own classes can hold is written as that. Any other is a model
folder that also holds its code.

`export.json` lists each file with its hash. That is how a later export knows that it may replace
the folder.
"""

import json
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from ... import __version__
from ...models import LanguageModel, ModelConfig
from ...models.registry import choices_of
from ..base import atomic
from ..base.errors import UserError, reason
from ..base.formats import VERSIONS, Record, read_json, sha256_of
from ..data.tokens.open_tokenizer import OpenTokenizer
from . import attribution, open_config, open_export
from .card import model_card
from .model import StoredModel
from .remote_code import flat_name, flat_sources

MANIFEST = "export.json"
CLASSES = {
    "AutoConfig": ("gatefuse.hf.config", "GatefuseConfig"),
    "AutoModel": ("gatefuse.hf.model", "GatefuseModel"),
    "AutoModelForCausalLM": ("gatefuse.hf.causal_lm", "GatefuseForCausalLM"),
    "AutoModelForSequenceClassification": (
        "gatefuse.hf.classifier",
        "GatefuseForSequenceClassification",
    ),
    "AutoTokenizer": ("gatefuse.hf.tokenizer", "GatefuseTokenizer"),
}
# Of what `save_pretrained` may add, the texts that a model needs. Others may be the user's paths.
NEEDED_TEXTS = {
    *("id2label", "label2id", "problem_type", "stop_strings", "cache_implementation"),
    *("bos_token", "eos_token", "pad_token", "unk_token", "sep_token", "cls_token", "mask_token"),
    *("added_tokens_decoder", "additional_special_tokens", "extra_special_tokens"),
    *("chat_template", "padding_side", "truncation_side", "model_input_names"),
}


def check_export(stored: StoredModel, folder: Path) -> None:
    """Raises if `stored` cannot be exported, or if that would change a file of the user's."""
    plugins = [f"its {choice}" for choice in choices_of(stored.config) if not choice.is_built_in]
    plugins += [f"the patch in {name}" for name in stored.patches]
    if plugins:
        raise UserError(
            f"{stored.path} cannot be exported: {plugins[0]} is a plugin's, whose code "
            "needs gatefuse. In transformers, import gatefuse.hf and the plugin, and load the model"
        )
    try:
        if folder.resolve() in (Path.cwd(), stored.path.resolve()):
            raise UserError(f"an export replaces {folder}, which is in use: choose another run_dir")
        found = _files_in(folder) if folder.exists() else []
        ours = read_json(folder / MANIFEST, "export") if MANIFEST in found else {}
        hashes = ours.get("files", {})
        for name in found:
            file = folder / name
            is_ours = file.is_file() and sha256_of(file) == hashes.get(name)
            if not is_ours and name != MANIFEST:
                raise UserError(
                    f"{file} is not as an export left it, and would be lost: choose another run_dir"
                )
    except OSError as error:
        raise UserError(f"cannot use {folder}: {error.strerror}; choose another run_dir") from None


def export(stored: StoredModel, model: LanguageModel, folder: Path) -> Record:
    """Write `model`, loaded from `stored`, to `folder`. Returns the content of `export.json`."""
    standard = open_export.standard_config(stored)
    standard_class = open_config.CLASSES[standard["model_type"]] if standard else None
    card = model_card(stored, sum(w.numel() for w in model.parameters()), standard_class)

    atomic.make_folder(folder.resolve().parent, "run_dir")
    with atomic.replacing(folder.resolve()) as draft:
        if standard:
            draft.mkdir()
            open_export.write(stored, standard, model.state_dict(), draft)
        else:
            _write_with_code(stored, model.state_dict(), draft)
        (draft / attribution.CARD).write_text(card, "utf-8")
        if stored.source:
            attribution.write_licence(stored.source["attribution"], draft)
        manifest = {
            "format_version": VERSIONS["export"],
            "gatefuse": __version__,
            "remote_code": not standard,
            "files": {name: sha256_of(draft / name) for name in _files_in(draft)},
        }
        atomic.write_json(draft / MANIFEST, manifest)
        check_export(stored, folder)  # now, since all that is in the folder is about to go
    return manifest


def _files_in(folder: Path) -> list[str]:
    """The names in it. Of the one subfolder that an export may have, those in that."""
    paths = set(folder.iterdir())
    if templates := set(folder.glob("additional_chat_templates/*")):
        paths = paths - {folder / "additional_chat_templates"} | templates
    return sorted(path.relative_to(folder).as_posix() for path in paths)


def _write_with_code(stored: StoredModel, weights: Record, draft: Path) -> None:
    replace(stored, path=draft, config=_without_unread_options(stored)).save(weights)
    for name, text in flat_sources(module for module, _ in CLASSES.values()).items():
        (draft / name).write_text(text, "utf-8")
    if (template := stored.path / "chat_template.jinja").is_file():
        shutil.copyfile(template, draft / template.name)
    auto_map = {auto: f"{flat_name(module)}.{name}" for auto, (module, name) in CLASSES.items()}
    _write_configs(stored, draft, auto_map)


def _without_unread_options(stored: StoredModel) -> ModelConfig:
    config = stored.config
    return replace(
        config,
        mixer_options={k: own for k, own in config.mixer_options.items() if k in config.mixers},
        mlp_options={k: own for k, own in config.mlp_options.items() if k in config.mlps},
    )


def _write_configs(stored: StoredModel, draft: Path, auto_map: dict[str, str]) -> None:
    """Point transformers to the code, and keep what its `save_pretrained` may have added."""
    tokenizer = {"AutoTokenizer": [None, auto_map["AutoTokenizer"]]}
    if isinstance(stored.tokenizer, OpenTokenizer):
        # transformers chose its class by the source's `model_type`, which this folder lacks.
        settings = json.loads(stored.tokenizer.files.get("tokenizer_config.json", "{}"))
        settings["tokenizer_class"] = type(stored.tokenizer.in_transformers).__name__
    else:
        settings = _publishable(stored.path / "tokenizer_config.json")
        settings |= {"tokenizer_class": "GatefuseTokenizer", "auto_map": tokenizer}
    atomic.write_json(draft / "tokenizer_config.json", settings)
    if generation := _publishable(stored.path / "generation_config.json"):
        atomic.write_json(draft / "generation_config.json", generation)
    ours = read_json(draft / "config.json", "model")
    config = ours | _publishable(stored.path / "config.json")
    config |= {key: ours[key] for key in ("format_version", "model")}
    head = "SequenceClassification" if stored.task.has_head else "CausalLM"
    models = {auto: name for auto, name in auto_map.items() if auto not in tokenizer}
    config |= {"architectures": [f"GatefuseFor{head}"], "auto_map": models, "dtype": "float32"}
    atomic.write_json(draft / "config.json", config)


def _publishable(path: Path) -> Record:
    """The numbers, flags and `NEEDED_TEXTS` of a JSON file, if it is there."""
    try:
        found = dict(json.loads(path.read_bytes())) if path.is_file() else {}
    except (ValueError, TypeError) as error:
        raise UserError(f"cannot read {path}: {reason(error)}") from None
    return {key: each for key, each in found.items() if key in NEEDED_TEXTS or not _has_text(each)}


def _has_text(value: Any) -> bool:
    return '"' in json.dumps(value)
