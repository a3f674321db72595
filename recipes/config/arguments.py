"""Arguments as users type them, rewritten into arguments that Hydra reads the same way."""

import re
import secrets
import shlex
import time
from collections.abc import Iterable
from operator import attrgetter
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import ChoiceSweep, Glob, Quote, QuotedString

from ..base.errors import UserError
from .settings import GROUPS, PRESETS, Settings

TEXT_KEYS = {
    *(
        "run_dir",
        "cache_dir",
        "checkpoint",
        "config",
        "tokenizer.name",
        "dashboard.results",
        "ablate.baseline",
    ),
    *("prompt", "prompt_file", "data.label_column", "data.label_separator", "data.pair_column"),
    *("data.text_column", "data.separator", "data.name", "data.subset", "data.revision"),
    *("data.train_split", "data.valid_split", "data.document_start"),
    *("wandb.project", "wandb.entity", "wandb.group"),
}
PATH_LIST_KEYS = {"data.train", "data.valid", "predict.input", "compare.runs", "plugins"}
PATH_LIST_KEYS |= {"evaluate.tasks"}
# The keys under which the user chooses the names.
OPEN_KEYS = ("model.mixer_options", "model.mlp_options", "optimizer.options", "data.sources")


def key_of(override: str) -> str:
    return override.lstrip("+~").partition("=")[0]


def within(key: str, *sections: str) -> bool:
    return any(key == section or key.startswith(f"{section}.") for section in sections)


def by_key(overrides: Iterable[str]) -> dict[str, str]:
    """The last value given for each key."""
    return {key_of(override): override.partition("=")[2] for override in overrides}


def new_run_dir(recipe: str) -> Path:
    return Path("runs") / f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{recipe}_{secrets.token_hex(2)}"


def quote(text: str) -> str:
    """`text` as a value in which neither Hydra nor OmegaConf finds any syntax."""
    escaped = re.sub(r"(\\*)\$\{", lambda match: 2 * match[1] + r"\${", text)
    return QuotedString(escaped, Quote.single).with_quotes()


def _is_quoted(text: str) -> bool:
    return re.fullmatch(r"""'[^']*'|"[^"]*\"""", text) is not None


def _quote_value(key: str, value: str) -> str:
    if key != "prompt" and (value == "null" or _is_quoted(value)):
        return value
    if key in PATH_LIST_KEYS and re.fullmatch(r"\[.*\]", value) and not Path(value).exists():
        items = re.findall(r"""\s*('[^']*'|"[^"]*"|[^,]+?)\s*(?:,|$)""", value[1:-1])
        return f"[{','.join(item if _is_quoted(item) else quote(item) for item in items)}]"
    return quote(value)


def undashed(argument: str) -> str:
    """`--train.steps=2`, as a wandb agent passes it, with Python's `None` for null."""
    match = re.fullmatch(r"--([\w.-]+)=(.*)", argument, re.S)
    if not match or match[1].partition(".")[0] not in Settings.__dataclass_fields__:
        return argument  # one of Hydra's flags
    return f"{match[1]}={'null' if match[2] == 'None' else match[2]}"


def for_hydra(argument: str) -> str:
    """`argument` with its value quoted, if that is a text or a path."""
    key, equals, value = argument.partition("=")
    name = key.lstrip("+")
    plain = re.sub(r"^data\.sources\.[^.]+\.", "data.", name)  # a source takes the keys of data
    if equals and plain in TEXT_KEYS | PATH_LIST_KEYS:
        value = _quote_value(plain, value)
    if name.startswith(OPEN_KEYS):
        key = f"++{name}"
    return f"{key}{equals}{value}"


def check_groups(overrides: list[str]) -> None:
    """Hydra answers a group that is given no name with a traceback."""
    groups = {*GROUPS, *PRESETS}
    for override in OverridesParser.create().parse_overrides(overrides):
        key, value = override.key_or_group, override.value()
        if not (folder := key.partition("/")[0]):
            raise UserError(f"cannot read {override.input_line!r}: write KEY=VALUE, with no spaces")
        is_group = folder in groups or (folder == "hydra" and not isinstance(value, dict))
        if not is_group or (override.is_delete() and value is None):
            continue
        names = value.list if isinstance(value, ChoiceSweep) else value
        if not isinstance(names, list) or override.is_delete():
            names = [value]
        if not all(isinstance(name, str | QuotedString | Glob) for name in names):
            flag = "--hydra-help" if folder == "hydra" else "--help"
            raise UserError(f"{key} must name one of its options, which {flag} lists")


def listed(value: Any) -> list[str]:
    """The entries of a key that takes one path or a list of them."""
    return [] if value is None else list(map(str, value if isinstance(value, list) else [value]))


def literal(value: Any) -> str:
    """A plain value in Hydra's grammar."""
    if isinstance(value, list):
        return f"[{','.join(map(literal, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{literal(each)}" for key, each in value.items()) + "}"
    if value is None:
        return "null"
    return repr(value) if isinstance(value, int | float) else quote(str(value))


def job_folder(sweep: list[str], number: int, overrides: list[str]) -> str:
    """The folder of one job of a sweep: its number, and its values of the swept keys."""
    parsed = OverridesParser.create().parse_overrides(sweep)
    swept = [override.key_or_group for override in parsed if override.is_sweep_override()]
    name = "_".join([str(number), *(f"{key}={by_key(overrides)[key]}" for key in swept)])
    return re.sub(r"[^\w.=+-]", "-", name)[:120]


def shell_command(settings: Settings) -> str:
    """The command line that repeats a job, in a new folder."""
    arguments = {"experiment": f"experiment={settings.experiment}"}
    for override in settings.command:
        key = key_of(override)
        text = attrgetter(key)(settings) if key in TEXT_KEYS | PATH_LIST_KEYS else None
        plain = re.sub(r"'([\w./-]+)'", r"\1", override) if key in PATH_LIST_KEYS else override
        arguments[key] = f"{key}={text}" if isinstance(text, str) else plain
    arguments.pop("run_dir", None)
    return shlex.join(["gatefuse", *arguments.values()])
