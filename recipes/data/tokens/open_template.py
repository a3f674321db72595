"""An open model's chat template: transformers renders it, and we locate the answers in the result.

An answer is what the template adds to the prompt that asks for it, up to a stop token. That needs
no generation markers, and the model learns each answer after the tokens that chatting gives it.
"""

import datetime
import json
import re
from typing import Any, NamedTuple

import numpy as np

from ....models.boundaries import marked
from ...base.errors import UserError, reason
from ...base.formats import Record
from .open_tokenizer import OpenTokenizer
from .tokenizer import Tokenizer

# What a message may hold beside its role and its content.
REASONING = ("reasoning_content", "reasoning", "thinking")
MESSAGE_FIELDS = ("tool_calls", "tool_call_id", "name", *REASONING)

CHATML_MARKERS = ("<|im_start|>", "<|im_end|>")
CHATML = """\
{%- for message in messages %}
    {{- '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\\n' }}
{%- endif %}
"""

# Some templates write today's date. In training it is fixed, or a run could not resume tomorrow.
TRAINING_DATE = datetime.datetime(2025, 1, 1)
TODAY = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")


class Conversation(NamedTuple):
    messages: list[Record]
    tools: list[Any] | None
    is_learned: list[bool]  # of each message
    where: str  # for an error

    def to_json(self) -> str:
        content = [self.messages, self.tools, self.is_learned]
        return json.dumps(content, ensure_ascii=False, default=str)

    def first(self, count: int) -> "Conversation":
        return self._replace(messages=self.messages[:count], is_learned=self.is_learned[:count])


class Example(NamedTuple):
    """One document to train on."""

    ids: list[int]
    is_answer: list[bool]


ANSWER = "It is this."
TRIAL = Conversation(
    [{"role": "user", "content": "What is it?"}, {"role": "assistant", "content": ANSWER}],
    tools=None,
    is_learned=[False, True],
    where="a trial conversation",
)


class OpenTemplate:
    def __init__(self, tokenizer: OpenTokenizer, for_training: bool = False) -> None:
        self.tokenizer = tokenizer
        self.for_training = for_training

    @staticmethod
    def exists_in(tokenizer: Tokenizer) -> bool:
        return isinstance(tokenizer, OpenTokenizer) and bool(
            tokenizer.in_transformers.chat_template
        )

    def prompt(self, chat: Conversation) -> np.ndarray:
        """The document that asks for the next answer."""
        text = self.render(chat, asks=True)
        self._require_rendered(chat, 0, text, asks=True)
        return marked(np.array(self._encode(text)))

    def examples(self, chat: Conversation) -> list[Example]:
        """One for the whole conversation, unless the template rewrites its earlier turns.

        Qwen3's drops the reasoning of earlier answers, and Mistral's moves the system prompt. An
        answer whose prompt does not continue the example so far starts a new one.
        """
        examples: list[Example] = []
        last = max(number for number, is_learned in enumerate(chat.is_learned) if is_learned)
        checked = 0
        for number, message in enumerate(chat.messages[: last + 1]):
            if message["role"] != "assistant":
                continue
            so_far = chat.first(number + 1)
            text = self.render(so_far, asks=False)
            self._require_rendered(so_far, checked, text, asks=False)
            checked = number + 1
            if not chat.is_learned[number]:
                continue
            prompt, rest = self._last_answer_apart(so_far, text)
            answer = self._up_to_stop(rest, so_far)
            is_answer = [False] * len(prompt) + [True] * len(answer)
            if examples and prompt[: len(examples[-1].ids)] == examples[-1].ids:
                earlier = examples.pop().is_answer
                is_answer[: len(earlier)] = earlier
            examples.append(Example(prompt + answer, is_answer))
        return examples

    def render(self, chat: Conversation, asks: bool) -> str:
        """With `asks`, the text ends with the opening of the next answer."""
        loaded = self.tokenizer.in_transformers
        try:
            template = loaded.get_chat_template(tools=chat.tools)
            if self.for_training:
                template = TODAY.sub(lambda call: repr(TRAINING_DATE.strftime(call[2])), template)
            return loaded.apply_chat_template(
                chat.messages,
                tools=chat.tools,
                chat_template=template,
                add_generation_prompt=asks,
                tokenize=False,
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise UserError(
                f"{chat.where}: the model's chat template fails on it: {reason(error)}"
            ) from None

    def _last_answer_apart(self, chat: Conversation, text: str) -> tuple[list[int], list[int]]:
        """The ids of the prompt for the last message, and of the rest of `chat`'s `text`."""
        asking = self.render(chat.first(len(chat.messages) - 1), asks=True)
        if not (asking and text.startswith(asking)):
            raise _cannot_locate(chat, "the conversation does not start with the prompt for it")
        prompt, whole = self._encode(asking), self._encode(text)
        if whole[: len(prompt)] == prompt:
            return prompt, whole[len(prompt) :]
        # One token spans the seam, and the model must write the answer after the prompt's own
        # tokens. Alone, some tokenizers would put a space before it, but not after a line break.
        for before in ("", "\n"):
            rest = self._encode(before + text[len(asking) :])[len(self._encode(before)) :]
            if self.decode(prompt + rest) == self.decode(whole):
                return prompt, rest
        raise _cannot_locate(chat, "one token spans the end of the prompt and the answer's start")

    def decode(self, ids: list[int]) -> str:
        return self.tokenizer.model.decode(ids, skip_special_tokens=False)

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer.model.encode(text, add_special_tokens=False).ids

    def _up_to_stop(self, ids: list[int], chat: Conversation) -> list[int]:
        stops = self.tokenizer.stop_ids
        written = json.dumps(chat.messages[-1], ensure_ascii=False, default=str)
        for name in filter(None, map(self.tokenizer.model.id_to_token, stops)):
            if name in written:
                raise _cannot_locate(chat, f"its text holds the stop token {name}")
        for count, token in enumerate(ids, start=1):
            if token in stops:
                return ids[:count]
        raise _cannot_locate(chat, "the template ends it with no stop token")

    def _require_rendered(self, chat: Conversation, first: int, text: str, asks: bool) -> None:
        """Raises if `text` lacks the tools, or a part of the messages from number `first` on.

        Templates ignore what they do not know, so a part is rendered only if a change shows.
        """
        if chat.tools and self._is_same(chat._replace(tools=None), text, asks):
            raise _no_place(chat.where, "tools")
        numbers = range(first, len(chat.messages))
        tags = {n: f" tag{n}gat" for n in numbers if chat.messages[n]["content"].strip()}
        tagged = [
            message | {"content": message["content"] + tags.get(number, "")}
            for number, message in enumerate(chat.messages)
        ]
        tagged_text = self.render(chat._replace(messages=tagged), asks)
        for number in numbers:
            message, where = chat.messages[number], f"{chat.where}, message {number + 1}"
            if number in tags and tags[number] not in tagged_text:
                raise _no_place(where, f"text, in the role {message['role']}")
            if message["role"] == "tool":  # its name and its id only repeat those of the call
                continue
            for field in MESSAGE_FIELDS:
                if field not in message or (asks and field in REASONING):  # often dropped by design
                    continue
                messages = chat.messages.copy()
                messages[number] = {key: each for key, each in message.items() if key != field}
                if self._is_same(chat._replace(messages=messages), text, asks):
                    raise _no_place(where, field)

    def _is_same(self, lesser: Conversation, text: str, asks: bool) -> bool:
        try:
            return self.render(lesser, asks) == text
        except UserError:  # so the template needs what was taken out
            return False


def is_chat_model(tokenizer: Tokenizer) -> bool:
    """Whether an open model stops where its template ends an answer. A base model may not."""
    if not (isinstance(tokenizer, OpenTokenizer) and OpenTemplate.exists_in(tokenizer)):
        return False
    try:
        return not tokenizer.stop_ids.isdisjoint(_after_an_answer(tokenizer))
    except UserError:  # which chatting will report
        return True


def ready_for_chat(tokenizer: OpenTokenizer) -> OpenTokenizer:
    """As it is for a chat model. A base model gets what it lacks: ChatML, and a stop token."""
    if not OpenTemplate.exists_in(tokenizer):
        start = tokenizer.model.id_to_token(tokenizer.start) if tokenizer.adds_start else ""
        source = f"{{{{- {start!r} }}}}\n{CHATML}" if start else CHATML
        tokenizer = tokenizer.with_markers(CHATML_MARKERS)
        tokenizer = tokenizer.with_files({"chat_template.jinja": source.encode()})
    closing = _after_an_answer(tokenizer)
    if closing and closing[0] in tokenizer.special_ids and tokenizer.stop_ids.isdisjoint(closing):
        tokenizer = tokenizer.with_stop_token(closing[0])

    template = OpenTemplate(tokenizer, for_training=True)
    (example,) = template.examples(TRIAL)
    learned = template.decode(example.ids[example.is_answer.index(True) :])
    if ANSWER not in learned:
        raise _cannot_locate(TRIAL, "a stop token comes before its text")
    question = TRIAL.first(1)
    has_opening = template.render(question, asks=True) != template.render(question, asks=False)
    if not (has_opening or learned.lstrip().startswith(ANSWER)):
        raise _cannot_locate(TRIAL, "the template ignores add_generation_prompt")
    return tokenizer


def _after_an_answer(tokenizer: OpenTokenizer) -> list[int]:
    """The tokens with which the template closes an answer's text."""
    _, _, after = OpenTemplate(tokenizer).render(TRIAL, asks=False).partition(ANSWER)
    return tokenizer.encode([after.lstrip()])[0].tolist()


def _cannot_locate(chat: Conversation, why: str) -> UserError:
    return UserError(
        f"{chat.where}, message {len(chat.messages)}: cannot locate this answer exactly in the "
        f"model's chat template, since {why}"
    )


def _no_place(where: str, part: str) -> UserError:
    return UserError(
        f"{where}: the model's chat template has no place for its {part}, which would be lost; "
        "move that into the text of a message, or remove it"
    )
