"""Ranks the groups that were scored on the same text, and says which differences are real."""

from collections import defaultdict

from ...base.formats import Record
from .groups import Run

UNITS = {"val_loss": "nats", "val_bits_per_byte": "bits per byte"}


def _scored_on(run: Run, runs: list[Run]) -> Record:
    """The validation text. If the summary lacks it, one with the same tokens and cap may not."""
    tokens, cap = run.summary["data_fingerprint"], run.settings["train.validation_tokens"]
    for other in (run, *runs):
        theirs = other.summary["data_fingerprint"], other.settings["train.validation_tokens"]
        validation = other.summary.get("validation")
        if theirs == (tokens, cap) and validation and validation["text"]:
            return validation
    return {"text": tokens, "tokenizer": tokens, "size": cap}


def _comparable(entries: list[Record], scored: dict[str, Record]) -> list[Record]:
    """The most groups that were scored on one text, if they are at least two."""
    by_text = defaultdict(list)
    for entry in entries:
        if entry["val_loss"] is not None:
            by_text[scored[entry["name"]]["text"]].append(entry)
    # One tokenizer with two caps scored two texts. Two tokenizers cannot cut at the same place.
    by_tokenizer: dict[str, dict[int, list[Record]]] = defaultdict(lambda: defaultdict(list))
    for entry in max(by_text.values(), key=len, default=[]):
        own = scored[entry["name"]]
        by_tokenizer[own["tokenizer"]][own["size"]].append(entry)
    found = [entry for sizes in by_tokenizer.values() for entry in max(sizes.values(), key=len)]
    return found if len(found) > 1 else []


def rank(entries: list[Record], groups: dict[str, list[Run]]) -> Record:
    """`groups`, best first and each with its `rank`; `ranked_by`; and the `answer`."""
    runs = [run for group in groups.values() for run in group]
    scored = {name: _scored_on(group[0], runs) for name, group in groups.items()}
    ranked = _comparable(entries, scored)
    tokenizers = {scored[entry["name"]]["tokenizer"] for entry in ranked}
    by_bytes = len(tokenizers) > 1 and ranked[0]["val_bits_per_byte"]
    key = "val_bits_per_byte" if by_bytes else "val_loss"
    ranked.sort(key=lambda entry: entry[key])

    same_text = len({scored[entry["name"]]["size"] for entry in ranked}) == 1
    for entry in entries:
        entry |= {"rank": None, "behind_best": None, "resolved": None}
    for place, entry in enumerate(ranked, start=1):
        entry["rank"] = place
        if place > 1:
            entry["behind_best"] = entry[key] - ranked[0][key]
            entry["resolved"] = same_text and not _doubt(ranked[0], entry, key)
    others = [entry for entry in entries if entry["rank"] is None]
    answer = _answer(ranked, others, key, same_text)
    return {"answer": answer, "ranked_by": key if ranked else None, "groups": ranked + others}


def _doubt(best: Record, other: Record, key: str) -> str | None:
    if min(len(best["seeds"]), len(other["seeds"])) < 2:
        return "one seed says nothing of the spread; sweep over seed=0,1,2"
    spread = max(high - low for low, high in (best[f"{key}_range"], other[f"{key}_range"]))
    overlap = best[f"{key}_range"][1] >= other[f"{key}_range"][0]
    if overlap or other[key] - best[key] <= spread:
        return f"it is inside the seeds' spread of {spread:.4f}"
    return None


def _answer(ranked: list[Record], others: list[Record], key: str, same_text: bool) -> str:
    if not ranked and len(others) == 1:
        return "These runs differ only in their seed, so there is nothing to rank."
    if not ranked:
        return "These runs were scored on different text, so they are not ranked."
    best, second = ranked[:2]
    cut = "the tokenizers scored different amounts of the text; set train.validation_tokens=null"
    doubt = _doubt(best, second, key) if same_text else cut
    gap = f"{second['behind_best']:.4f} {UNITS[key]}"
    if doubt:
        answer = f"{best['name']} leads {second['name']} by {gap}, which is unresolved: {doubt}."
    else:
        answer = f"{best['name']} beats {second['name']} by {gap}, more than the seeds' spread."
    if left_out := "; ".join(entry["name"] for entry in others):
        answer += f" Scored on other text, and not ranked: {left_out}."
    return answer
