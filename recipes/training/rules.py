"""What each `auto` means: a few power laws in the budget and the model's size.

The laws are not fitted yet; `benchmarks/fit_rules.py` fits them from run folders. Until then
they are anchored on what has been measured: `mini` under `optimizer=tuned`, whose batch size and
learning rate are near their best from 16M to 40M tokens. Every exponent is an assumption.
"""

import math
from dataclasses import dataclass

ANCHOR = {"tokens": 25e6, "step_tokens": 16384, "width": 384, "parameters": 17e6, "matrix_lr": 0.02}


@dataclass(frozen=True)
class Law:
    at_anchor: float
    exponents: dict[str, float]

    def __call__(self, **quantities: float) -> float:
        factors = ((quantities[name] / ANCHOR[name]) ** k for name, k in self.exponents.items())
        return self.at_anchor * math.prod(factors)


# `mini` at 80M tokens, where it beats `small` in less time, and ten tokens a parameter at 10B.
PARAMETERS = Law(6.3e6, {"tokens": 0.85})
STEP_TOKENS = Law(16384, {"tokens": 0.6})
LR = Law(6e-3, {"step_tokens": 0.5, "tokens": -0.25, "width": -0.25})
# The weights then remember a share of the run that shrinks as each parameter gets more tokens.
WEIGHT_DECAY = Law(
    0.05, {"step_tokens": 1.0, "matrix_lr": -1.0, "tokens": -0.5, "parameters": -0.5}
)

# The highest values that have done well in any run. The laws pass them in runs of few steps.
HIGHEST_LR, HIGHEST_WEIGHT_DECAY = 9e-3, 0.3
# Of the learning rate of `tuned`. AdamW's best for `mini` is half of it, and falls with the width.
LR_SHARES = {"tuned": Law(1.0, {}), "muon": Law(1.0, {}), "adamw": Law(0.5, {"width": -0.5})}
CHAT_LR_SHARE = 0.1  # of the checkpoint's; more makes a model forget its pretraining
MOST_PARAMETERS_A_TOKEN = 1.0  # in the blocks, for each token of data that is read many times

WIDTHS = (64, 128, 256, 384, 512, 640, 768, 896, 1024, 1280, 1536, 1792, 2048, 2560, 3072, 4096)
SECONDS_BETWEEN_CHECKPOINTS = 600


def layers(width: int) -> int:
    """Like the two rules below, it gives `mini` and `small` at their widths."""
    return max(width // 64, 2)


def mlp_width(width: int) -> int:
    return 256 * math.ceil(8 * width / (3 * 256))


def pooled_every(layers: int) -> int:
    return min(math.ceil(2 * layers / 3), 6)


def tokens_for(parameters: int) -> float:
    """The inverse of `PARAMETERS`."""
    growth = parameters / PARAMETERS.at_anchor
    return ANCHOR["tokens"] * growth ** (1 / PARAMETERS.exponents["tokens"])


def lr(optimizer: str, width: int, step_tokens: float, tokens: float) -> float:
    of_tuned = min(LR(step_tokens=step_tokens, tokens=tokens, width=width), HIGHEST_LR)
    return of_tuned * LR_SHARES[optimizer](width=width)


def weight_decay(matrix_lr: float, parameters: int, step_tokens: float, tokens: float) -> float:
    sizes = {"parameters": parameters, "step_tokens": step_tokens, "tokens": tokens}
    return min(WEIGHT_DECAY(matrix_lr=matrix_lr, **sizes), HIGHEST_WEIGHT_DECAY)


def tuning_share(optimizer: str, width: int, step_tokens: float, is_chat: bool) -> float:
    """From a checkpoint's run to one that goes on from it, the learning rate scales as this."""
    of_batch = step_tokens ** LR.exponents["step_tokens"]
    return of_batch * LR_SHARES[optimizer](width=width) * (CHAT_LR_SHARE if is_chat else 1)
