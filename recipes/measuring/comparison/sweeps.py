"""The numbers that were swept, each against the groups that differ in it alone."""

from collections import defaultdict

from ...config.settings import BUDGETS
from .groups import Group, name_of

Sweep = dict[float, Group]  # by the swept number, in ascending order


def sweeps_of(groups: list[Group]) -> dict[str, dict[str, Sweep]]:
    """By the swept key, and then by the rest of the groups' name."""
    found = {}
    typed = {key for group in groups for run in group.runs for key in run.typed}
    for key in (key for group in groups[:1] for key in group.label if key in typed):
        numeric = [group for group in groups if type(group.label[key]) in (int, float)]
        lines: dict[str, Sweep] = defaultdict(dict)
        for group in sorted(numeric, key=lambda group: group.label[key]):
            rest = {other: value for other, value in group.label.items() if other != key}
            lines[name_of(rest)][group.label[key]] = group
        if swept := {rest: line for rest, line in lines.items() if len(line) > 1}:
            found[key] = swept
    return found


def edges(groups: list[Group], leader: str) -> dict[str, str]:
    """The keys whose best value may lie outside the sweep, each with `lowest` or `highest`."""
    found = {}
    for key, lines in sweeps_of(groups).items():
        for line in lines.values() if key not in BUDGETS else []:
            if line[max(line)].name == leader:
                found[key] = "highest"
            elif line[min(line)].name == leader and min(line) != 0:
                found[key] = "lowest"
    return found
