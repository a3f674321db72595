"""A Transformer of the same sizes as a gatefuse model: RoPE, flash attention and a SwiGLU MLP."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from gatefuse.kernels import eager
from gatefuse.models import ModelConfig, SwiGLUMLP
from gatefuse.models.layers import INIT_STD, linear

HEAD_DIM = 64


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(x.dtype)


class Block(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        width = config.width
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width), nn.RMSNorm(width)
        self.project, self.out = linear(width, 3 * width), linear(width, width)
        self.mlp = SwiGLUMLP(width, config.mlp_width)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        q, k, v = self.project(self.attention_norm(x)).unflatten(2, (3, -1, HEAD_DIM)).unbind(2)
        q, k, v = (each.transpose(1, 2) for each in (rotate(q, cos, sin), rotate(k, cos, sin), v))
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(self.mlp_norm(x))


class Transformer(nn.Module):
    """Its blocks and its loss are compiled."""

    def __init__(self, config: ModelConfig, vocab_size: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocab_size, config.width)
        nn.init.normal_(self.embedding.weight, std=INIT_STD)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.norm = nn.RMSNorm(config.width)
        self.stream = torch.float32 if config.residual_in_fp32 else torch.bfloat16
        for block in self.blocks:
            block.compile()

    def loss(self, tokens: Tensor, targets: Tensor) -> Tensor:
        rates = 1e4 ** -(torch.arange(0, HEAD_DIM, 2, device=tokens.device) / HEAD_DIM)
        angles = torch.arange(tokens.shape[1], device=tokens.device)[:, None, None] * rates
        x, cos, sin = self.embedding(tokens).to(self.stream), angles.cos(), angles.sin()
        # Either flash implementation, whichever torch prefers on this card.
        with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION]):
            for block in self.blocks:
                x = block(x, cos, sin)
        return self._score(x, targets)

    @torch.compile
    def _score(self, x: Tensor, targets: Tensor) -> Tensor:
        return eager.linear_cross_entropy(self.norm(x), self.embedding.weight, targets)
