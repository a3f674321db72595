"""The usual layouts of chat data, each read whole as turns of a role and a text, or refused."""

import contextlib
import json
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ...base.errors import UserError
from ..tokens.markers import END_OF_TURN, ROLES, Part
from ..tokens.open_template import MESSAGE_FIELDS, Conversation
from ..tokens.template import (
    LEARNING_FLAGS,
    ROLE_NAMES,
    TEXT_TYPES,
    UNRENDERED,
    UNRENDERED_IN_A_MESSAGE,
)
from .encodings import unix_line_ends

LAYOUTS = {  # by the first column: the others that it needs
    "messages": (),
    "conversations": (),
    "instruction": ("output",),
    "prompt": ("completion",),
}
# The columns that any layout may have beside its own.
SYSTEM = ("system", "system_prompt", "system_message")
HISTORY = ("history", "chat_history")
WITH_THE_PROMPT = ("instruction", "input", "context")
LISTS = ("messages", "conversations", *HISTORY, *UNRENDERED)  # which a table holds as JSON
FLAG_VALUES = {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}


class Number(str):
    """A number in JSON, as it was written. It is text everywhere but in a tool and in its calls."""

    __slots__ = ()


class Turn(NamedTuple):
    role: str
    text: str
    is_context: bool = False  # an answer that the model reads, and does not learn
    fields: Mapping[str, Any] = {}  # for an open model's template, such as `tool_calls`


def layout_of(names: list[str], preferred: str, where: str) -> dict[str, str]:
    """The columns to read, by their usual names. `preferred` settles a tie of two layouts."""
    have = {name.strip().casefold(): name for name in names}
    whole = [first for first, others in LAYOUTS.items() if have.keys() >= {first, *others}]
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
    return with_side_columns({name: have[name] for name in (whole[0], *LAYOUTS[whole[0]])}, names)


def with_side_columns(columns: dict[str, str], names: list[str]) -> dict[str, str]:
    """`columns`, and the others among `names` that carry a part of the conversation."""
    others = {name.strip().casefold(): name for name in names if name not in columns.values()}
    sides = (*SYSTEM, *HISTORY, *WITH_THE_PROMPT, *UNRENDERED)
    return columns | {side: others[side] for side in sides if side in others}


def conversation_of(cells: Mapping[str, Any], where: str, is_open: bool) -> list[Turn]:
    """From the cells that `layout_of` named. With `is_open`, for an open model's template."""
    _refuse_unrendered(cells, UNRENDERED, ("tools",) if is_open else (), where)
    turns = _own_turns(cells, where, is_open)
    earlier = []
    for name in HISTORY:
        earlier += _history(cells.get(name), f"{where}, {name}", is_open)
    system = turns[:1] if turns and turns[0].role == "system" else []
    rest = turns[len(system) :]
    if len(rest) <= len(earlier) or rest[: len(earlier)] != earlier:  # or `history` is a copy
        turns = system + earlier + rest
    answers = [turn for turn in turns if turn.role == "assistant" and not turn.is_context]
    if not any(turn.text.strip() or "tool_calls" in turn.fields for turn in answers):
        raise UserError(f"{where}: no answer of the assistant to learn; fix or remove that row")
    for name in SYSTEM:
        text = _text(cells.get(name), where)
        if text and not _is_copy(text, [turn for turn in turns if turn.role == "system"]):
            turns.insert(0, Turn("system", text))
    return turns


def stored_parts(turns: Iterable[Turn]) -> list[Part]:
    """What the cache stores for our own template, and what copies are known by for any.

    An answer that is context only has its marker twice, of which the chat task keeps one.
    """
    parts = []
    for turn in turns:
        if turn.is_context:
            parts.append((ROLES["assistant"], ""))
        if turn.role not in ROLES:  # a tool's result
            parts.append(("", turn.text))
            continue
        parts += parts_of([turn])
        if "tool_calls" in turn.fields:
            parts.append(("", str(turn.fields["tool_calls"])))
    return parts


def open_conversation(turns: list[Turn], tools: Any, where: str) -> Conversation:
    if tools and not isinstance(tools, list):
        raise UserError(f"{where}: its tools must be a list; got {tools!r:.40}")
    messages = [{"role": turn.role, "content": turn.text, **turn.fields} for turn in turns]
    learned = [turn.role == "assistant" and not turn.is_context for turn in turns]
    return Conversation(messages, _with_numbers(tools) or None, learned, where)


def parts_of(turns: Iterable[Turn]) -> list[Part]:
    """What the model reads. The chat template gives the same."""
    parts = []
    for turn in turns:
        parts += [(ROLES[turn.role], unix_line_ends(turn.text)), (END_OF_TURN, "")]
    return parts


def _own_turns(cells: Mapping[str, Any], where: str, is_open: bool) -> list[Turn]:
    """Those of the layout's own columns, with what belongs to the prompt."""
    sides = {name: _text(cells.get(name), f"{where}, {name}") for name in WITH_THE_PROMPT}
    if "output" in cells:
        prompt = _paragraphs(sides.pop("instruction"), sides.pop("input"))
        turns = [Turn("user", prompt), *_turns("assistant", cells["output"], where, is_open)]
    elif "prompt" in cells:
        turns = _turns("user", cells["prompt"], where, is_open)
        turns += _turns("assistant", cells["completion"], where, is_open)
    else:
        turns = turns_of(cells.get("messages", cells.get("conversations")), where, is_open)

    prompts = [turn for turn in turns if turn.role != "assistant"]
    missing = {name: text for name, text in sides.items() if not _is_copy(text, prompts)}
    if not missing:
        return turns
    if "output" not in cells and not isinstance(cells.get("prompt", []), str | None):
        raise UserError(
            f"{where}: no message has the text of its {min(missing)}, which would be lost; "
            "move it into a message, or remove that column"
        )
    prompt = _paragraphs(missing.pop("instruction", ""), turns[0].text, *missing.values())
    return [Turn("user", prompt), *turns[1:]]


def _is_copy(text: str, turns: list[Turn]) -> bool:
    return not text.strip() or any(text.strip() in turn.text for turn in turns)


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(text for text in texts if text)


def _history(cell: Any, where: str, is_open: bool) -> list[Turn]:
    """From pairs of a prompt and its answer, or from messages."""
    if not cell:
        return []
    if isinstance(cell, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in cell):
        roles = ("user", "assistant")
        return [Turn(r, _text(t, where)) for pair in cell for r, t in zip(roles, pair, strict=True)]
    return turns_of(cell, where, is_open)


def _turns(role: str, cell: Any, where: str, is_open: bool) -> list[Turn]:
    if isinstance(cell, list):
        return turns_of(cell, where, is_open)
    return [Turn(role, _text(cell, where))]


def turns_of(messages: Any, where: str, is_open: bool = False) -> list[Turn]:
    """From a list of `role` and `content`, or of ShareGPT's `from` and `value`."""
    if not (isinstance(messages, list) and all(isinstance(each, Mapping) for each in messages)):
        raise UserError(f"{where}: a conversation must be a list of objects with role and content")
    return [_turn(each, f"{where}, message {n}", is_open) for n, each in enumerate(messages, 1)]


def _turn(message: Mapping[str, Any], where: str, is_open: bool) -> Turn:
    named = message.get("role", message.get("from"))
    content = message.get("content", message.get("value"))
    roles = ROLE_NAMES | {"tool": "tool"} if is_open else ROLE_NAMES
    if (role := roles.get(str(named).casefold())) is None:
        wanted = "system, user, assistant or tool" if is_open else "system, user or assistant"
        raise UserError(f"{where}: the role must be {wanted}; got {named!r:.40}")
    kept = MESSAGE_FIELDS if is_open else ()
    _refuse_unrendered(message, UNRENDERED_IN_A_MESSAGE, kept, where)
    fields = {name: _with_numbers(message[name]) for name in kept if message.get(name)}
    if "tool_calls" in fields:
        fields["tool_calls"] = _tool_calls(fields["tool_calls"], where)
    elif content is None:
        raise UserError(f"{where}: it has no content")
    if role != "assistant":
        return Turn(role, _text(content, where), fields=fields)
    parts = content if isinstance(content, list) else []
    if not all(_is_learned(part, where) for part in parts if isinstance(part, Mapping)):
        raise UserError(f"{where}: an answer is learned whole or not at all; flag the message")
    return Turn(role, _text(content, where), not _is_learned(message, where), fields)


def _tool_calls(calls: Any, where: str) -> list[dict[str, Any]]:
    """Templates take a call's arguments as an object, and OpenAI's format has them as JSON text."""
    if not (isinstance(calls, list) and all(isinstance(call, dict) for call in calls)):
        raise UserError(f"{where}: its tool_calls must be a list of objects; got {calls!r:.40}")
    for call in calls:
        function = call.get("function", call)
        if isinstance(function, dict) and isinstance(function.get("arguments"), str):
            with contextlib.suppress(json.JSONDecodeError):
                function["arguments"] = json.loads(function["arguments"])
    return calls


def _with_numbers(value: Any) -> Any:
    """A copy, in which each `Number` is a number again."""
    if isinstance(value, Mapping):
        return {key: _with_numbers(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_with_numbers(each) for each in value]
    return json.loads(value) if isinstance(value, Number) else value


def _is_learned(answer: Mapping[str, Any], where: str) -> bool:
    flags = {name: str(answer[name]) for name in LEARNING_FLAGS if answer.get(name) is not None}
    for name, value in flags.items():
        if value.casefold() not in FLAG_VALUES:
            raise UserError(f"{where}: its {name} must be 0, 1, false or true; got {value:.40}")
    return all(FLAG_VALUES[value.casefold()] for value in flags.values())


def _refuse_unrendered(
    fields: Mapping[str, Any], names: Iterable[str], kept: tuple[str, ...], where: str
) -> None:
    for name in names:
        if fields.get(name) and name not in kept:
            raise UserError(
                f"{where}: the chat template has no place for its {name}, which would be lost; "
                "move that into the text, or remove it"
            )


def _text(content: Any, where: str) -> str:
    """A text, or a list of parts of type `text`."""
    if content is None:
        return ""
    texts = []
    for part in content if isinstance(content, list) else [content]:
        is_text = isinstance(part, Mapping) and (part.get("type") or "text") in TEXT_TYPES
        text = part.get("text") if is_text else part
        if not isinstance(text, str):
            raise UserError(f"{where}: found {content!r:.40} where text should be")
        texts.append(text)
    return "".join(texts)
