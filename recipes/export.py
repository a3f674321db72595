"""`recipe=export`: a model as a folder that runs with torch and transformers alone."""

from pathlib import Path

from .base.errors import UserError
from .base.formats import Record
from .base.terminal import say
from .config.settings import Settings
from .folders.export import check_export, export
from .folders.model import StoredModel


def run(settings: Settings) -> Record:
    if not settings.checkpoint:
        raise UserError("recipe=export needs checkpoint: a run or a model folder")
    stored, folder = StoredModel.open(settings.checkpoint), Path(str(settings.run_dir))
    check_export(stored, folder)

    from .inference.loading import load_for  # only now, so that a mistake is reported at once

    result = export(stored, load_for(settings, stored).model, folder)
    how = "with trust_remote_code=True" if result["remote_code"] else "as one of its own classes"
    say(f"The export is in {folder}. transformers loads it {how}")
    return result
