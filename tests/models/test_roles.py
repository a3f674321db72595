"""A parameter's role, and what follows from it."""

import copy

import pytest
import torch
from torch import nn

from gatefuse.models import Classifier, LanguageModel, ModelConfig, register_mlp, set_role
from gatefuse.models.flops import flops_per_token
from gatefuse.models.roles import roles_of


@register_mlp("with_every_role")
class WithEveryRole(nn.Module):
    def __init__(self, config, *, ops):
        super().__init__()
        self.linear = nn.Linear(config.width, 4)
        self.table = nn.Embedding(100, 4)
        self.taps = nn.Parameter(torch.ones(2, 3, 4))
        router = nn.Linear(4, 4, bias=False)
        set_role(router.weight, "vector")
        self.router = copy.deepcopy(router)

    def forward(self, x):
        return x


CONFIG = ModelConfig(8, 1, 8, 0, mlps=["with_every_role"], pointer_reach=0)


def test_roles_have_defaults_and_outlast_copies_and_new_parameters():
    model = copy.deepcopy(Classifier(CONFIG, 10, 3)).to("meta").to_empty(device="cpu")
    roles = {name.removeprefix("blocks.0.mlp."): role for name, role in roles_of(model).items()}
    wanted = {"embedding.weight": "embedding", "head.weight": "head", "norm.weight": "vector"}
    wanted |= {"linear.weight": "matrix", "linear.bias": "vector", "table.weight": "table"}
    wanted |= {"taps": "vector", "router.weight": "vector"}
    assert roles.items() >= wanted.items()
    assert {type(weight) for weight in model.parameters()} == {nn.Parameter}


def test_mfu_counts_matrices_or_what_a_layer_says_and_no_table():
    model = LanguageModel(CONFIG, 10)
    others = 6 * (10 * 8 + 4 * 8 * 8)  # the head and the recurrence
    assert flops_per_token(model, 5) == others + 6 * 8 * 4
    model.blocks[0].mlp.flops = lambda seq_len: 100 * seq_len
    assert flops_per_token(model, 5) == others + 500


def test_wrong_role_is_named():
    with pytest.raises(ValueError, match="one of matrix, embedding, head, table, vector"):
        set_role(nn.Parameter(torch.ones(2)), "bias")
    with pytest.raises(ValueError, match="two axes"):
        set_role(nn.Parameter(torch.ones(2)), "matrix")
