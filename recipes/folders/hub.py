"""An open model's files, from the Hugging Face hub. None of them is code."""

import functools
import re
from pathlib import Path

from ..base.errors import UserError, reason
from ..data.tokens.open_tokenizer import FILES
from . import attribution, open_config, open_weights


def is_hub_name(given: str | Path) -> bool:
    """OWNER/NAME, unless OWNER is here. `runs/mine` never is, even from the wrong directory."""
    match = re.fullmatch(r"(\w[\w.-]*)/\w[\w.-]*", str(given), re.ASCII)
    if match is None or not isinstance(given, str):
        return False
    return match[1] != "runs" and not Path(match[1]).exists()


@functools.cache  # so that a job sees one revision
def fetch(name: str) -> Path:
    """Its folder in the hub's cache. A model that we cannot run is refused before its weights."""
    import huggingface_hub

    try:
        config = Path(huggingface_hub.hf_hub_download(name, "config.json"))
        open_config.sizes_of(open_config.read(config), name)
        folder = config.parent  # whose name is the revision
        files = [*FILES, open_weights.INDEX, "model.safetensors"]
        files += [attribution.CARD, *attribution.LICENCE_FILES]
        huggingface_hub.snapshot_download(name, revision=folder.name, allow_patterns=files)
        for shard in open_weights.files_in(folder, name):
            huggingface_hub.hf_hub_download(name, shard.name, revision=folder.name)
    except UserError:
        raise
    except Exception as error:  # from the hub, the network or the name's own form
        raise UserError(
            f"{name} is neither a model folder, a checkpoint, nor a run that has one, and fetching "
            f"it from the Hugging Face hub failed: {reason(error)}"
        ) from None
    return folder
