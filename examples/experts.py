"""An MLP of your own: a mixture of experts, with a loss that keeps their load balanced.

python train.py plugins=[examples/experts.py] model.mlps=[swiglu,moe]

Every expert runs on every token, and the router weighs the results. That keeps the shapes static,
as a CUDA graph needs, and suits a few experts.
"""

import torch
from torch import Tensor, nn

from gatefuse.kernels import Ops
from gatefuse.models import Context, ModelConfig, SwiGLUMLP, register_mlp


@register_mlp("moe")
class Experts(nn.Module):
    def __init__(
        self,
        config: ModelConfig,
        *,
        ops: Ops,
        experts: int = 4,
        top: int = 2,
        balance: float = 0.01,
    ) -> None:
        super().__init__()
        self.top = top
        self.balance = balance
        self.router = nn.Linear(config.width, experts, bias=False)
        # Coarse scores would change which experts are chosen.
        self.router.fp8 = False  # type: ignore[assignment]
        self.experts = nn.ModuleList(
            SwiGLUMLP(config.width, config.mlp_width // top, ops=ops, out_std=0)
            for _ in range(experts)
        )

    def forward(self, x: Tensor, *, context: Context) -> Tensor:
        probabilities = self.router(x).softmax(-1)
        best = probabilities.topk(self.top).indices
        chosen = torch.zeros_like(probabilities).scatter(-1, best, 1.0)

        # The balance loss of Switch Transformer (Fedus et al., 2022), for each sequence. It is 1
        # where every expert gets the same share.
        load = chosen.mean(1) / self.top
        imbalance = len(self.experts) * (load * probabilities.mean(1)).sum(-1).mean()
        context.add_loss("balance", self.balance * imbalance)
        context.log("busiest", load.amax(-1).mean())

        outputs = torch.stack([expert(x) for expert in self.experts], dim=-1)
        return (outputs * (probabilities * chosen).unsqueeze(-2)).sum(-1)
