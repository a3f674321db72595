"""The three properties of a layer, checked on random input."""

import contextlib
import copy
import itertools
import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..kernels import Ops, select
from .config import ModelConfig
from .context import Context, takes_context
from .registry import Choice, Factory, build_layer

TOLERANCE = 1e-4  # of the largest output, in fp32
LENGTH, SHORT_LENGTH = 150, 16


class LayerFault(ValueError):
    """A fault that a check has found, and not an error that the layer itself has raised."""


@torch.no_grad()
def randomise_zeros(module: nn.Module) -> None:
    """A weight that starts at zero hides the gradients before it, and any leak through it."""
    generator = torch.Generator().manual_seed(0)
    for weight in module.parameters():
        if not weight.any():
            std = 0.5 * weight[0].numel() ** -0.5 if weight.ndim > 1 else 0.5
            weight.copy_(std * torch.randn(weight.shape, generator=generator))


def check_mixer(
    mixer: str | Factory | nn.Module, config: ModelConfig | None = None, **options: Any
) -> list[str]:
    """Check a mixer, given by its name, its class or an instance, which is left as it is.

    Raises ValueError if it returns a wrong shape or sees a later token. If a packed document
    differs from the same alone, or a text in pieces from the whole, it warns, and returns the
    warnings' texts. It takes `ops`, `device` and `length`; other keywords go to the mixer.
    """
    return _check(mixer, config, True, **options)


def check_mlp(
    mlp: str | Factory | nn.Module, config: ModelConfig | None = None, **options: Any
) -> list[str]:
    """`check_mixer` for an MLP. It has no state, so no token's output may depend on another."""
    return _check(mlp, config, False, **options)


def _check(
    layer: str | Factory | nn.Module,
    config: ModelConfig | None,
    is_mixer: bool,
    /,
    *,
    ops: Ops | None = None,
    device: str | torch.device = "cpu",
    length: int = LENGTH,
    **options: Any,
) -> list[str]:
    config = config or ModelConfig(width=64, layers=2, mlp_width=128, pooled_every=0)
    name = layer if isinstance(layer, str) else getattr(layer, "__name__", type(layer).__name__)
    choice = Choice.mixer(name, config) if is_mixer else Choice.mlp(name, config)
    vocab_size = options.get("vocab_size", 256)
    gpus = [device] if torch.device(device).type == "cuda" else []
    with torch.random.fork_rng(gpus), torch.no_grad():
        torch.manual_seed(0)
        if isinstance(layer, nn.Module):
            module = copy.deepcopy(layer)
        else:
            factory = choice.factory() if isinstance(layer, str) else layer
            options = choice.options | options
            module = build_layer(factory, config, vocab_size, ops or select(), options)
        probe = Probe(module.to(device), is_mixer, config.width, vocab_size, length, device)
        faults = probe.faults(str(choice))
    for fault in faults:
        warnings.warn(fault, stacklevel=3)
    return faults


@torch.no_grad()
def decodes_alike(layer: nn.Module, is_mixer: bool, block: int, like: nn.Embedding) -> bool:
    """False if a text in pieces differs from the whole. `like` has the sizes and the device."""
    device = like.weight.device
    with (
        torch.random.fork_rng([device] if device.type == "cuda" else []),
        torch.autocast(device.type, enabled=False),
    ):
        for length in (LENGTH, SHORT_LENGTH):
            # A layer may take no text so long, or be one that cannot be copied or run in fp32.
            with contextlib.suppress(Exception):
                own = copy.deepcopy(layer).float().eval()
                sizes = like.embedding_dim, like.num_embeddings, length
                return Probe(own, is_mixer, *sizes, device, block).state_fault() is None
    return True


class Inputs(NamedTuple):
    x: Tensor
    tokens: Tensor
    resets: Tensor

    def span(self, start: int, end: int, sequences: int | None = None) -> "Inputs":
        return Inputs(*(part[:sequences, start:end] for part in self))


def call_layer(
    layer: nn.Module, is_mixer: bool, block: int, inputs: Inputs, state: Any = None
) -> Any:
    """As a block calls it."""
    context = Context(inputs.tokens, inputs.resets, block, inputs.x.device)
    extra = {"context": context} if takes_context(layer) else {}
    if is_mixer:
        return layer(inputs.x, inputs.resets, state, **extra)
    return layer(inputs.x, **extra), None


class Probe:
    """Two random sequences for a layer: one of several packed documents, and one of a single."""

    def __init__(
        self,
        layer: nn.Module,
        is_mixer: bool,
        width: int,
        vocab_size: int,
        length: int,
        device: str | torch.device,
        block: int = 0,
    ) -> None:
        self.name = type(layer).__name__
        self.layer = layer
        self.is_mixer = is_mixer
        self.block = block
        self.buffers = {name: buffer.clone() for name, buffer in layer.named_buffers()}
        self.vocab_size = vocab_size
        self.length = length = max(length, 8)
        self.bounds = sorted({0, length // 5, length // 5 + 1, length // 2 + 3, length})
        resets = torch.zeros(2, length, dtype=torch.bool)
        resets[0, self.bounds[:-1]] = True
        resets[1, 0] = True
        parts = torch.randn(2, length, width), torch.randint(vocab_size, (2, length)), resets
        self.inputs = Inputs(*(part.to(device) for part in parts))

    @torch.no_grad()
    def faults(self, name: str) -> list[str]:
        """Raises `LayerFault` for one that would make the loss a lie. It changes the layer."""
        self.name = name
        randomise_zeros(self.layer)
        for training in (True, False):
            self.layer.train(training)
            self._check_causal()
        return [fault for fault in (self._packing_fault(), self.state_fault()) if fault]

    def _call(self, inputs: Inputs, state: Any = None) -> tuple[Tensor, Any]:
        torch.manual_seed(0)  # for dropout
        for name, buffer in self.layer.named_buffers():  # such as a router's running bias
            if name in self.buffers and buffer.shape == self.buffers[name].shape:
                buffer.copy_(self.buffers[name])
        own = inputs._replace(x=inputs.x.clone())
        result = call_layer(self.layer, self.is_mixer, self.block, own, state)
        is_pair = isinstance(result, tuple | list) and len(result) == 2
        y = result[0] if is_pair else result
        if not is_pair or not isinstance(y, Tensor) or y.shape != inputs.x.shape:
            has_y = is_pair and isinstance(y, Tensor)
            got = f"y of shape {list(y.shape)}" if has_y else type(y).__name__
            wanted = "(y, state)" if self.is_mixer else "y"
            raise LayerFault(
                f"{self.name} must return {wanted}, where y has the shape of x, "
                f"{list(inputs.x.shape)}; it returned {got}"
            )
        if not y.isfinite().all():
            raise LayerFault(f"{self.name} returns values that are not finite")
        return y, result[1]

    def _check_causal(self) -> None:
        whole, _ = self._call(self.inputs)
        stride = self.length // 6 | 1  # odd, so that the cuts fall all over a chunk
        for cut in sorted({1, 2, 3, *range(5, self.length, stride), self.length - 1}):
            x, tokens, resets = (part.clone() for part in self.inputs)
            x[:, cut:] = 1 - 3 * x[:, cut:]
            tokens[:, cut:] = (tokens[:, cut:] + 1) % self.vocab_size
            resets[:, cut] = ~resets[:, cut]
            other_text = self.inputs._replace(x=x, tokens=tokens)
            for changed in (other_text, self.inputs._replace(resets=resets)):
                y, _ = self._call(changed)
                if _differ(y[:, :cut], whole[:, :cut], whole):
                    raise LayerFault(
                        f"{self.name} sees a later token, so its loss would mean nothing: "
                        f"a change from position {cut} on moved an earlier output. Make it causal"
                    )

    def _packing_fault(self) -> str | None:
        whole, _ = self._call(self.inputs)
        for start, end in itertools.pairwise(self.bounds):
            alone, _ = self._call(self.inputs.span(start, end, sequences=1))
            if _differ(alone, whole[:1, start:end], whole):
                return (
                    f"{self.name} gives a packed document other outputs than it gives the "
                    "same alone: let nothing pass a token where `resets` is true"
                )
        return None

    def state_fault(self) -> str | None:
        if not self.is_mixer:
            state, remedy = None, "make it a mixer"
        elif hasattr(self.layer, "initial_state"):
            state = self.layer.initial_state(2)  # type: ignore[operator]
            remedy = "mend its state, or remove initial_state"
        else:
            return None
        whole, _ = self._call(self.inputs)
        cuts = sorted({0, 1, 2, self.bounds[1], self.length - 3, self.length})
        for start, end in itertools.pairwise(cuts):
            y, state = self._call(self.inputs.span(start, end), state)
            if _differ(y, whole[:, start:end], whole):
                return (
                    f"{self.name} gives a text in pieces other outputs than it gives the "
                    f"whole, so generation must read it all again for each token: {remedy}"
                )
        return None


def _differ(got: Tensor, wanted: Tensor, whole: Tensor) -> bool:
    return bool((got - wanted).abs().max() > TOLERANCE * whole.abs().max())
