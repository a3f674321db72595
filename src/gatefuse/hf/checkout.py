"""In a checkout's root, our `kernels/` hides the package of that name that transformers imports.

Importing this module imports that package, if it is installed, so that transformers finds it.
"""

import importlib
import sys
from importlib.machinery import PathFinder
from pathlib import Path


def _import_hidden_package() -> None:
    path = sys.path[:]
    others = [entry for entry in path if not Path(entry, "kernels/_selection.py").exists()]
    if others == path or not PathFinder.find_spec("kernels", others):
        return
    sys.path[:] = others
    try:
        importlib.import_module("kernels")
    finally:
        sys.path[:] = path


_import_hidden_package()
