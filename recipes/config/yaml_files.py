"""Settings as YAML, read and written so that a text stays a text and a number a number."""

import re
from pathlib import Path
from typing import Any

import yaml

from ..base.errors import UserError, reason
from .arguments import holds
from .marks import PATHS, TEXT

TAG = "tag:yaml.org,2002:"
EXPONENT = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+")
UNSAFE = re.compile("[\x85\u2028\u2029]")  # line breaks that PyYAML does not read back as written


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        loader = yaml.SafeLoader(path.read_bytes())
        root = loader.get_single_node()
        content = loader.construct_document(_as_meant(root)) if root else None
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        place = getattr(error, "problem_mark", None)
        line = f", line {place.line + 1}" if place else ""
        raise UserError(f"cannot read {path}{line}: {reason(error)}") from None
    if not isinstance(content, dict | None):
        raise UserError(f"{path} must hold keys and values, as a run's config.yaml does")
    return {str(name): value for name, value in (content or {}).items()}


def _as_meant(node: yaml.Node, key: str = "") -> yaml.Node:
    """PyYAML alone reads `no` as false and `1e-1` as a text, and drops a key that is repeated."""
    if isinstance(node, yaml.MappingNode):
        seen = set()
        for name, value in node.value:
            inner = f"{key}.{name.value}".removeprefix(".")
            if inner in seen:
                problem = f"{inner} is given twice: merge the two"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=name.start_mark)
            seen.add(inner)
            if name.tag in (f"{TAG}bool", f"{TAG}null"):
                name.tag = f"{TAG}str"
            _as_meant(value, inner)
    elif isinstance(node, yaml.SequenceNode):
        for entry in node.value:
            _as_meant(entry, key)
    elif holds(key, TEXT, PATHS) and node.tag != f"{TAG}null":
        node.tag = f"{TAG}str"
    elif isinstance(node, yaml.ScalarNode) and not node.style and EXPONENT.fullmatch(node.value):
        node.tag = f"{TAG}float"
    elif node.tag in (f"{TAG}timestamp", f"{TAG}binary"):  # no key holds either
        node.tag = f"{TAG}str"
    return node


def as_yaml(content: dict[str, Any]) -> str:
    """What `read_yaml` reads as `content`."""

    class Dumper(yaml.SafeDumper):
        pass

    def text(dumper: yaml.SafeDumper, value: str) -> yaml.Node:
        needs_quotes = EXPONENT.fullmatch(value) or UNSAFE.search(value)
        return dumper.represent_scalar(f"{TAG}str", value, '"' if needs_quotes else None)

    Dumper.add_representer(str, text)
    return yaml.dump(content, Dumper=Dumper, sort_keys=False, allow_unicode=True)
