"""The usual layouts of chat data, each read as turns of a role and a text."""

from collections.abc import Mapping
from typing import Any

from ...base.errors import UserError

LAYOUTS = {  # by the first column: those that it needs too, and those that it may have
    "messages": ((), ("system",)),
    "conversations": ((), ("system",)),
    "instruction": (("output",), ("input", "system")),
    "prompt": (("completion",), ("system",)),
}
ROLES = {"system": "system", "user": "user", "assistant": "assistant"}
ROLES |= {"developer": "system", "human": "user", "gpt": "assistant", "model": "assistant"}

Turn = tuple[str, str]


def layout_of(names: list[str], preferred: str, where: str) -> dict[str, str]:
    """The columns to read, by their usual names. `preferred` settles a tie of two layouts."""
    have = {name.strip().casefold(): name for name in names}
    whole = [first for first, (others, _) in LAYOUTS.items() if have.keys() >= {first, *others}]
    if preferred in whole:
        whole = [preferred]
    if len(whole) > 1:
        raise UserError(
            f"{where}: the conversation may be in {' or '.join(whole)}; "
            "set data.text_column to one of these"
        )
    if not whole:
        raise UserError(
            f"{where}: no conversation among {names[:20]}. Chat reads messages; conversations; "
            "instruction, input and output; or prompt and completion. For other names, set "
            "data.text_column to the prompt's and data.label_column to the answer's"
        )
    needed, optional = LAYOUTS[whole[0]]
    return {name: have[name] for name in (whole[0], *needed, *optional) if name in have}


def conversation_of(cells: Mapping[str, Any], where: str) -> list[Turn]:
    """`cells` are those that `layout_of` named, and hold at least one answer."""
    if "instruction" in cells:
        asked = [_text(cells.get(name), where) for name in ("instruction", "input")]
        prompt = "\n\n".join(text for text in asked if text)
        turns = [("user", prompt), *_turns("assistant", cells["output"], where)]
    elif "prompt" in cells:
        turns = _turns("user", cells["prompt"], where)
        turns += _turns("assistant", cells["completion"], where)
    else:
        turns = turns_of(cells.get("messages", cells.get("conversations")), where)
    if not any(role == "assistant" and text.strip() for role, text in turns):
        raise UserError(f"{where}: no answer of the assistant to learn; mend or remove that row")
    system = _text(cells.get("system"), where)
    if system and turns[0][0] != "system":
        turns.insert(0, ("system", system))
    return turns


def _turns(role: str, cell: Any, where: str) -> list[Turn]:
    return turns_of(cell, where) if isinstance(cell, list) else [(role, _text(cell, where))]


def turns_of(messages: Any, where: str) -> list[Turn]:
    """From a list of `role` and `content`, or of ShareGPT's `from` and `value`."""
    if not (isinstance(messages, list) and all(isinstance(each, Mapping) for each in messages)):
        raise UserError(f"{where}: a conversation must be a list of objects with role and content")
    turns = []
    for number, message in enumerate(messages, start=1):
        place = f"{where}, message {number}"
        role = message.get("role", message.get("from"))
        content = message.get("content", message.get("value"))
        if str(role).casefold() not in ROLES:
            raise UserError(
                f"{place}: the role must be system, user or assistant; got {role!r:.40}"
            )
        if content is None:
            raise UserError(f"{place}: it has no content")
        turns.append((ROLES[role.casefold()], _text(content, place)))
    return turns


def _text(content: Any, where: str) -> str:
    """A text, or a list of parts of type `text`."""
    parts = content if isinstance(content, list) else [content or ""]
    texts = [part.get("text") if isinstance(part, Mapping) else part for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise UserError(f"{where}: found {content!r:.40} where text should be")
    return "".join(map(str, texts))
