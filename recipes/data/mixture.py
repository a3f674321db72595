"""Several corpora under one tokenizer, each with its share of the sequences."""

from dataclasses import dataclass
from fractions import Fraction

from ..base.formats import digest
from .corpus import Corpus
from .tokens.tokenizer import Tokenizer


@dataclass(frozen=True)
class Mixture:
    tokenizer: Tokenizer
    corpora: dict[str, Corpus]  # in the order of their names
    shares: dict[str, Fraction]

    @property
    def name(self) -> str:
        return f"a mixture of {', '.join(self.corpora)}"

    @property
    def fingerprint(self) -> str:
        return digest(
            {name: [str(self.shares[name]), c.fingerprint] for name, c in self.corpora.items()}
        )

    @property
    def scored_text(self) -> str:
        """The shares belong to it, since they weigh the sources' scores."""
        return digest(
            sorted([str(self.shares[name]), c.scored_text] for name, c in self.corpora.items())
        )


Data = Corpus | Mixture


def is_whole(data: Data) -> bool:
    """Whether every source that is trained on has been read to its end, or to its cap."""
    if isinstance(data, Mixture):
        return all(corpus.is_whole for name, corpus in data.corpora.items() if data.shares[name])
    return data.is_whole


def corpora_of(data: Data) -> list[Corpus]:
    return list(data.corpora.values()) if isinstance(data, Mixture) else [data]
