"""`recipe=export`: a model as a folder that runs with torch and transformers alone."""

from pathlib import Path

from .base.formats import Record
from .base.terminal import say, warn
from .config.settings import Settings
from .folders.export import check_export, export
from .folders.model import StoredModel


def run(settings: Settings) -> Record:
    stored, folder = StoredModel.open(str(settings.checkpoint)), Path(str(settings.run_dir))
    check_export(stored, folder)

    from .inference.loading import load_for  # only now, so that a mistake is reported at once

    result = export(stored, load_for(settings, stored).model, folder)
    if stored.source:
        inherited = stored.source["attribution"]["card"]
        if missing := [key for key in ("base_model", "license") if key not in inherited]:
            warn(
                f"the model card has no {' or '.join(missing)}, since the open model gave none: "
                f"complete {folder / 'README.md'} before you publish it"
            )
    how = "with trust_remote_code=True" if result["remote_code"] else "as one of its own classes"
    say(f"The export is in {folder}. transformers loads it {how}")
    return result
