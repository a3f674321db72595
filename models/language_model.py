"""The language model: the trunk, a head that by default is its embedding, and the copy pointer."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..kernels import Ops, select
from ..kernels.tokens import IGNORED, count_valid
from .config import ModelConfig
from .embedding import embed, trains_plain_embedding
from .fp8 import Sites
from .layers import linear
from .pointer import Candidates, Pointer, PointerSums, StepCandidates, ids_of
from .promises import is_traceable, traceable
from .roles import record_roles, set_role
from .states import State
from .trunk import Trunk


class Batch(NamedTuple):
    tokens: Tensor
    targets: Tensor
    resets: Tensor | None
    classes: Tensor | None = None  # see `LanguageModel.losses`
    head: Tensor | None = None  # the head's rows for those classes, if they are gathered already


class Losses(NamedTuple):
    task: Tensor  # of the targets, reduced as asked; all that validation scores
    added: dict[str, Tensor]  # further terms to train on, each a mean over the tokens
    logged: dict[str, Tensor]


class Prediction(NamedTuple):
    """What a model has read of a piece of text. The head turns it into logits or losses."""

    hidden: Tensor
    state: State | None  # if one came in
    candidates: Candidates | StepCandidates | None  # of the pointer

    def mixed(self, logits: Tensor, positions: Tensor | None = None) -> Tensor:
        return logits if self.candidates is None else self.candidates.mixed(logits, positions)


class CrossEntropy(nn.Module):
    """A head's matmul and its loss, as one op. With the `pointer`'s sums, that of the mixture."""

    def __init__(self, ops: Ops) -> None:
        super().__init__()
        self.ops = ops
        self.fp8_sites: Sites | None = None

    @traceable
    def forward(
        self,
        x: Tensor,
        weight: Tensor,
        targets: Tensor,
        reduction: str,
        pointer: PointerSums | None = None,
        **options: Any,
    ) -> Tensor:
        sites = self.fp8_sites if reduction == "sum" and torch.is_grad_enabled() else None
        if pointer is None:
            if sites is not None:
                return self.ops.fp8_loss(x, weight, targets, sites.of_matmul())
            return self.ops.linear_cross_entropy(x, weight, targets, reduction=reduction, **options)

        # p = (softmax[target] + exp(copied)) / exp(normaliser), with weights relative to the gate
        copied = pointer.over_matching - pointer.gate
        normalisers = F.softplus(pointer.over_all - pointer.gate) * (targets != IGNORED)
        if reduction not in ("sum", "mean"):
            generated = -self.ops.linear_cross_entropy(x, weight, targets, reduction=reduction)
            return normalisers - torch.logaddexp(generated, copied)
        if sites is not None:
            total = self.ops.fp8_loss(x, weight, targets, sites.of_matmul(), other=copied)
        else:
            total = self.ops.mixture_loss(x, weight, targets, copied)
        total = total + normalisers.sum()
        return total if reduction == "sum" else total / count_valid(targets, IGNORED)


class LanguageModel(Trunk):
    """Its decoding state is that of the trunk, and then an entry for the pointer, if it has one."""

    def __init__(self, config: ModelConfig, vocab_size: int, *, ops: Ops | None = None) -> None:
        super().__init__()
        self.config = config
        self.add_trunk(config, vocab_size, ops or select())
        self.pointer = Pointer(config, self.ops) if config.pointer_reach else None
        self.cross_entropy = CrossEntropy(self.ops)
        self.lm_head: nn.Linear | None = None
        if not config.tied_head:
            self.lm_head = linear(config.width, vocab_size)
            vars(self.lm_head)["fp8"] = False  # its matmul is that of `cross_entropy`
            set_role(self.lm_head.weight, "head")  # type: ignore[arg-type]
            record_roles(self.lm_head)

    @property
    def vocabulary_weight(self) -> Tensor:
        """`[vocabulary, width]`: what turns hidden states into logits."""
        if self.config.tied_head:
            return self.embedding.weight
        if self.lm_head is None:
            raise ValueError("this model has a task's head in place of the one that writes text")
        return self.lm_head.weight

    def forward(
        self, tokens: Tensor, resets: Tensor | None = None, state: State | None = None
    ) -> tuple[Tensor, State | None]:
        """Final hidden states `[B, T, width]` of `tokens` `[B, T]`, and the state if one came in.

        `resets` `[B, T]` is true where a document starts; nothing crosses such a boundary.
        """
        if state is None:
            return self.read(tokens, resets).hidden, None
        prediction = self.predict(tokens, resets, state)
        return prediction.hidden, prediction.state

    def next_logits(
        self, tokens: Tensor, resets: Tensor | None = None, state: State | None = None
    ) -> tuple[Tensor, State | None]:
        """Like `forward`, with the logits `[B, T, vocabulary]` of the token after each.

        With a pointer they are the mixture's log-probabilities, which no hidden state gives alone.
        """
        prediction = self.predict(tokens, resets, state)
        return self.logits_of(prediction), prediction.state

    def predict(
        self, tokens: Tensor, resets: Tensor | None = None, state: State | None = None
    ) -> Prediction:
        if self.pointer is None or not tokens.numel():
            reading = self.read(tokens, resets, state)
            return Prediction(reading.hidden, reading.state, None)
        of_trunk, cache = (None, None) if state is None else (state[:-1], state[-1][0])
        reading = self.read(tokens, resets, of_trunk)
        candidates, cache = self.pointer.read(reading.hidden, ids_of(tokens), resets, cache)
        after = None if reading.state is None else [*reading.state, (cache,)]
        return Prediction(reading.hidden, after, candidates)

    def logits_of(self, prediction: Prediction, positions: Tensor | None = None) -> Tensor:
        """`[B, K, vocabulary]` at `positions` `[B, K]` of the piece, or at all of them."""
        hidden, weight = prediction.hidden, self.vocabulary_weight
        if positions is not None:
            hidden = hidden.take_along_dim(positions[..., None], dim=1)
        return prediction.mixed(F.linear(hidden.to(weight.dtype), weight), positions)

    def last_logits(self, prediction: Prediction) -> Tensor:
        """`[B, vocabulary]`."""
        batch, length, _ = prediction.hidden.shape
        last = torch.full((batch, 1), length - 1, device=prediction.hidden.device)
        return self.logits_of(prediction, last)[:, 0]

    def losses_of(self, prediction: Prediction, targets: Tensor) -> Tensor:
        """The loss of each target, `[B, T]`, without all the logits at once."""
        candidates = prediction.candidates
        assert not isinstance(candidates, StepCandidates)
        sums = None if candidates is None else candidates.sums(targets)
        return self.cross_entropy(prediction.hidden, self.vocabulary_weight, targets, "none", sums)

    def initial_state(self, batch: int) -> State:
        state = super().initial_state(batch)
        return state if self.pointer is None else [*state, (self.pointer.initial_state(batch),)]

    def prefill_state(self, batch: int) -> State:
        state = super().prefill_state(batch)
        return state if self.pointer is None else [*state, (self.pointer.prefill_state(batch),)]

    def state_for_steps(self, state: State, steps: int) -> State:
        if self.pointer is None:
            return super().state_for_steps(state, steps)
        ring = self.pointer.for_steps(state[-1][0], steps)
        return [*super().state_for_steps(state[:-1], steps), (ring,)]

    def task_loss(self, hidden: Tensor, batch: Batch, reduction: str) -> Tensor:
        weight, targets = batch.head, batch.targets
        if weight is None:
            weight = self.vocabulary_weight
            weight = weight if batch.classes is None else weight.index_select(0, batch.classes)
        sums = None
        if self.pointer is not None and not batch.tokens.is_floating_point():
            sums = self.pointer.sums(hidden, batch.tokens, targets, batch.resets)
        if batch.classes is not None:
            rows = torch.searchsorted(batch.classes, targets.contiguous())
            targets = torch.where(targets == IGNORED, targets, rows)
        return self.cross_entropy(hidden, weight, targets, reduction, sums)

    def count_targets(self, targets: Tensor) -> Tensor:
        return (targets != IGNORED).sum()

    def losses(
        self,
        tokens: Tensor,
        targets: Tensor,
        resets: Tensor | None = None,
        reduction: str = "mean",
        classes: Tensor | None = None,
    ) -> Losses:
        """The terms of the loss, by name.

        With `classes`, the softmax is over those ids alone. They are sorted and distinct, and
        every target is among them.
        """
        batch, embedded = Batch(tokens, targets, resets, classes), None
        if trains_plain_embedding(self) and not tokens.is_floating_point():
            embedded, head = embed(self, tokens, classes if self.config.tied_head else None)
            if self.config.tied_head:
                batch = batch._replace(head=head)
        reading = self.read(tokens, resets, embedded=embedded)
        task = self.task_loss(reading.hidden, batch, reduction)
        return Losses(task, reading.report.summed_losses(), reading.report.mean_logs())

    def loss(
        self, tokens: Tensor, targets: Tensor, resets: Tensor | None = None, reduction: str = "mean"
    ) -> Tensor:
        """The cross-entropy of `targets`, of which -100 is ignored.

        In training mode, a mean or a sum includes the terms that the layers add.
        """
        losses = self.losses(tokens, targets, resets, reduction)
        if reduction == "none" or not (self.training and losses.added):
            return losses.task
        weight = self.count_targets(targets) if reduction == "sum" else 1
        return losses.task + weight * sum(losses.added.values())

    def loss_of_guessing(self) -> float:
        return math.log(self.embedding.num_embeddings)

    def head_flops(self, seq_len: int, classes: int | None = None) -> float:
        """Of a token's forward and backward pass, which scores so many `classes`, or else all."""
        scored = (classes or self.embedding.num_embeddings) * self.config.width
        of_pointer = 0 if self.pointer is None else self.pointer.flops(seq_len)
        return (6 if self.vocabulary_weight.requires_grad else 2) * scored + of_pointer

    def compile_layers(self) -> None:
        """Apply `torch.compile` to each layer and to the loss, in place.

        Every layer starts and ends with a matmul, so there is nothing to fuse across layers, and
        each kind is compiled once whatever the depth.
        """
        in_blocks = [module for block in self.blocks for module in block.children()]
        for module in (*in_blocks, self.norm, self.pointer, self.cross_entropy):
            if module is not None and not isinstance(module, nn.Dropout):
                whole = self.ops.are_built_in and is_traceable(module)
                module.compile(fullgraph=whole, dynamic=False)
