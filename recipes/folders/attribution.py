"""An open model's name and licence, which every model tuned from it passes on to its export."""

import base64
from pathlib import Path

import yaml

from ..base.errors import UserError, reason
from ..base.formats import Record
from ..base.terminal import note

CARD = "README.md"
LICENCE_KEYS = ("license", "license_name", "license_link")  # of a model card's metadata
LICENCE_FILES = tuple(
    name + suffix
    for name in ("LICENSE", "LICENCE", "License", "license", "NOTICE", "Notice", "USE_POLICY")
    for suffix in ("", ".txt", ".md")
)


def read(folder: Path, hub_name: str | None) -> Record:
    """`card` is the metadata for the export's model card, and `files` are in base64.

    A local folder's path is never published, so it has a name only if it is an export of ours.
    """
    metadata = _card_metadata(folder / CARD)
    card = {key: metadata[key] for key in LICENCE_KEYS if _is_text(metadata.get(key))}
    if hub_name:
        card["base_model"] = hub_name
    elif metadata.get("tags") == ["gatefuse"] and _is_text(metadata.get("base_model")):
        card["base_model"] = metadata["base_model"]
    found = [path for path in folder.iterdir() if path.name in LICENCE_FILES and path.is_file()]
    files = {path.name: base64.b64encode(path.read_bytes()).decode() for path in sorted(found)}
    return {"card": card, "files": files}


def write_licence(attribution: Record, folder: Path) -> None:
    for name, content in attribution["files"].items():
        if name not in LICENCE_FILES:  # a stored model gives the name, and it becomes a path
            raise UserError(f"the model is damaged: {name!r} is not the name of a licence file")
        (folder / name).write_bytes(base64.b64decode(content))


def _card_metadata(path: Path) -> Record:
    from huggingface_hub import metadata_load

    if not path.is_file():
        return {}
    try:
        return metadata_load(path) or {}
    except (ValueError, yaml.YAMLError) as error:
        note(f"warning: cannot read the licence in {path}: {reason(error)}")
        return {}


def _is_text(value: object) -> bool:
    """A card may list several licences."""
    items = value if isinstance(value, list) else [value]
    return all(isinstance(item, str) for item in items)
