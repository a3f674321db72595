"""A small tokenizer of each family, laid out as the well-known ones are."""

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from gatefuse.recipes.data.tokens.tokenizer import Tokenizer

LETTERS = [*"abcdehst.,'</>", "é"]


def _tokenizer(model, special, **parts):
    tokenizer = tokenizers.Tokenizer(model)
    for name, part in parts.items():
        setattr(tokenizer, name, part)
    tokenizer.add_special_tokens(special)
    return Tokenizer(tokenizer)


def _numbered(pieces):
    return {piece: number for number, piece in enumerate(pieces)}


def byte_fallback():
    pieces = ["<unk>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "▁a", *LETTERS]
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    return _tokenizer(
        models.BPE(_numbered(pieces), [("▁", "a")], unk_token="<unk>", byte_fallback=True),
        ["<unk>", "</s>"],
        normalizer=normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]),
        decoder=decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)]),
    )


def word_piece():
    pieces = ["[UNK]", "[SEP]", *LETTERS, *(f"##{letter}" for letter in LETTERS), "n't"]
    return _tokenizer(
        models.WordPiece(_numbered(pieces), unk_token="[UNK]"),
        ["[UNK]", "[SEP]"],
        pre_tokenizer=pre_tokenizers.BertPreTokenizer(),
        decoder=decoders.WordPiece(),
    )


def unigram():
    pieces = [("<unk>", 0.0), ("</s>", 0.0), *((p, -3.0) for p in ["▁", "▁a", "▁the", *LETTERS])]
    return _tokenizer(
        models.Unigram(pieces, 0),
        ["<unk>", "</s>"],
        pre_tokenizer=pre_tokenizers.Metaspace(),
        decoder=decoders.Metaspace(),
    )


def byte_level():
    return Tokenizer.train_bpe(["a café, 日本語 🙂 the cat"] * 3, 280)


FAMILIES = {
    family.__name__: family() for family in (byte_level, byte_fallback, word_piece, unigram)
}
