"""A mixer that reads the token ids: a gated recurrence whose values come partly from a table.

python train.py plugins=[examples/value_table.py] model.mixers=[value_table,recurrence]
"""

import torch
from torch import Tensor, nn

from gatefuse.kernels import Ops
from gatefuse.models import Context, ModelConfig, register_mixer


@register_mixer("value_table")
class ValueTable(nn.Module):
    def __init__(self, config: ModelConfig, *, ops: Ops, vocab_size: int) -> None:
        super().__init__()
        self.ops = ops
        self.table = nn.Embedding(vocab_size, config.width)  # its role is `table`, so not Muon's
        self.project = nn.Linear(config.width, 3 * config.width, bias=False)
        self.out = nn.Linear(config.width, config.width, bias=False)
        self.gate_bias = nn.Parameter(torch.linspace(0, -5, config.width))
        nn.init.zeros_(self.table.weight)
        nn.init.zeros_(self.out.weight)

    def initial_state(self, batch: int) -> Tensor:
        return self.gate_bias.new_zeros(batch, len(self.gate_bias), dtype=torch.float32)

    def forward(
        self, x: Tensor, resets: Tensor | None, state: Tensor | None, *, context: Context
    ) -> tuple[Tensor, Tensor]:
        gate, value, out_gate = self.project(x).chunk(3, dim=-1)
        value = value + self.table(context.tokens).to(value.dtype)
        y, state = self.ops.gated_scan(
            gate,
            value,
            state,
            resets=resets,
            logits=True,
            gate_bias=self.gate_bias,
            out_gate=out_gate,
        )
        return self.out(y), state
