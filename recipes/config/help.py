"""`--help`: the keys by recipe, each with its value and the comment beside it in the source."""

import inspect
import json
import re
from typing import Any

from omegaconf import DictConfig, OmegaConf

from .arguments import within
from .compose import options_of
from .settings import GROUPS, PRESETS, SECTIONS, Settings
from .stored import OTHER_RECIPES, flatten

USAGE = """gatefuse trains small language models on fused Triton kernels, and measures the gain.

Usage: gatefuse [GROUP=OPTION ...] [KEY=VALUE ...]    in a checkout: python train.py ...
       gatefuse -m kernels=eager,fused seed=0,1       a sweep, which ends with a comparison
       gatefuse --hydra-help                          Hydra's own flags"""
HEADINGS = {
    "Every recipe": "run_dir config plugins checkpoint seed kernels precision wandb",
    "Data, for recipe=pretrain, finetune, prepare, ablate and evaluate": "data tokenizer cache_dir",
    "recipe=pretrain, and also finetune and ablate": (
        "model train optimizer trainer compile cuda_graphs activation_checkpointing profile"
    ),
    "recipe=generate": "prompt prompt_file generate",
    **{f"recipe={name}": name for name in ("finetune", *OTHER_RECIPES) if name != "generate"},
}


def lines_of_help() -> dict[str, str]:
    found: dict[str, str] = {}
    for prefix, kind in {"": Settings, **{f"{name}.": s for name, s in SECTIONS.items()}}.items():
        comments = re.findall(r"^    (\w+): .*?  # (.*)$", inspect.getsource(kind), re.M)  # type: ignore[arg-type]
        found |= {prefix + name: comment for name, comment in comments}
    return found


def help_text(config: DictConfig) -> str:
    container: Any = OmegaConf.to_container(config, resolve=True)
    values, explained = flatten(container), lines_of_help()
    lines = [USAGE, "", "Groups and their options"]
    lines += [f"  {group}: {', '.join(options_of(group))}" for group in (*PRESETS, *GROUPS)]
    for heading, sections in HEADINGS.items():
        lines += ["", heading]
        for section in sections.split():
            for key in (key for key in values if within(key, section)):
                value = json.dumps(values[key], ensure_ascii=False, separators=(",", ":"))
                setting = f"{key}={value}".replace('"', "")
                lines.append(f"  {setting:<36} {explained.get(key, '')}")
    return "\n".join(lines)
