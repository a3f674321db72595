"""New tokens as text, in parts that add up to what decoding them all at once would give."""

import itertools
import re
from collections.abc import Sequence

from ..data.tokens.tokenizer import Tokenizer

BYTE_TOKEN = re.compile(r"<0x[0-9A-Fa-f]{2}>")  # of a byte-fallback tokenizer
PARTIAL = "\ufffd"  # what a decoder writes for a part of a character


class TextStream:
    """Holds tokens back while a later one could still change their text.

    A decoder treats the start of a text apart, so tokens are decoded after the last ones given out.
    For a prompt a plain letter stands in: one stray byte spoils a whole run of byte tokens, and
    would reach back into a prompt that ends in one.
    """

    def __init__(self, tokenizer: Tokenizer, follows_text: bool) -> None:
        self.tokenizer = tokenizer
        self.held: list[int] = []
        self.before = self._letter() if follows_text else []

    def step(self, token: int) -> str:
        if token in self.tokenizer.special_ids:  # which have no text
            return ""
        self.held.append(token)
        text = "" if self._is_byte(token) else self._text(self.held)
        if not text or text.endswith(PARTIAL):
            return ""
        self.before, self.held = self.held, []
        return text

    def finish(self) -> str:
        """What is still held, less a character that the end has cut."""
        endings = range(max(len(self.held) - 3, 0), len(self.held) + 1)
        return max((self._text(self.held[:end]).rstrip(PARTIAL) for end in endings), key=len)

    def _text(self, tokens: Sequence[int]) -> str:
        decode = self.tokenizer.decode
        return decode([*self.before, *tokens])[len(decode(self.before)) :]

    def _is_byte(self, token: int) -> bool:
        return bool(BYTE_TOKEN.fullmatch(self.tokenizer.model.id_to_token(token) or ""))

    def _letter(self) -> list[int]:
        likely = self.tokenizer.encode(["a"])[0].tolist()
        for token in itertools.chain(likely, range(self.tokenizer.vocab_size)):
            if self.tokenizer.decode([token]).strip().isalpha() and not self._is_byte(token):
                return [token]
        return []


class Continuation:
    """The text after one prompt, up to an end token or a stop string.

    As in transformers, a stop string may begin in the prompt or be a special token's name, and the
    text keeps the whole token that completes it.
    """

    def __init__(
        self, tokenizer: Tokenizer, prompt: list[int], in_chat: bool, stop_strings: Sequence[str]
    ) -> None:
        self.tokenizer = tokenizer
        has_text = prompt not in ([], [tokenizer.start])
        self.stream = TextStream(tokenizer, follows_text=has_text and not in_chat)
        self.ends = tokenizer.ends(in_chat)
        self.stop_strings = stop_strings
        self.has_ended = False
        # A token has a byte or more, so this many tokens or characters hold any stop string.
        self.reach = max((len(stop.encode()) for stop in stop_strings), default=0)
        last = prompt[max(len(prompt) - self.reach, 0) :]
        self.recent = tokenizer.model.decode(last, skip_special_tokens=False)

    def step(self, token: int) -> str:
        self.has_ended = self.has_ended or token in self.ends
        if self.has_ended:
            return ""
        part = self.stream.step(token)
        if self.stop_strings:
            self.has_ended = self._completes_a_stop(token, part)
        return part

    def finish(self) -> str:
        return self.stream.finish()

    def _completes_a_stop(self, token: int, part: str) -> bool:
        is_special = token in self.tokenizer.special_ids
        name = str(self.tokenizer.model.id_to_token(token)) if is_special else ""
        known = len(self.recent)
        text = self.recent + part + self.stream.finish() + name  # with what the stream holds back
        self.recent = (self.recent + part + name)[-self.reach :]
        return any(stop in text[max(known - len(stop) + 1, 0) :] for stop in self.stop_strings)
