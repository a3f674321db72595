import pytest
import torch
from torch import nn

from gatefuse.models import check_mixer, check_mlp, register_mixer


class Mixer(nn.Module):
    """`mix` behind a projection that starts at zero, and so hides what it does."""

    def __init__(self, config, *, ops, mix):
        super().__init__()
        self.mix, self.out = mix, nn.Linear(config.width, config.width, bias=False)
        nn.init.zeros_(self.out.weight)

    def forward(self, x, resets=None, state=None):
        return self.out(self.mix(x, resets, self.training)), state


class Forgetful(Mixer):
    def initial_state(self, batch):
        return torch.zeros(batch)


def shifted(x, resets, _):
    return nn.functional.pad(x, (0, 0, 1, -1)) * ~resets[..., None]


LEAKS = {
    "the next token": lambda x, *_: x + x.roll(-1, 1),
    "a little of the row's mean": lambda x, *_: x + 0.05 * x.mean(1, keepdim=True),
    "its own pair": lambda x, *_: x[:, (torch.arange(x.shape[1]) | 1).clamp(max=x.shape[1] - 1)],
    "the next boundary": lambda x, resets, _: x * ~resets.roll(-1, 1)[..., None],
    "only in training": lambda x, _, training: x - training * x.mean(1, keepdim=True),
}


@pytest.mark.parametrize("name", ["recurrence", "attention", "window"])
def test_built_in_mixers_have_every_property(name):
    assert check_mixer(name, length=300) == []


@pytest.mark.parametrize("leak", LEAKS)
def test_leak_behind_a_zero_weight_is_refused(leak):
    with pytest.raises(ValueError, match="'Mixer' sees a later token"):
        check_mixer(Mixer, mix=LEAKS[leak])


def test_other_properties_get_a_warning_and_dropout_is_no_fault():
    assert check_mixer(Mixer, mix=shifted) == []
    assert check_mixer(Mixer, mix=lambda x, _, on: nn.functional.dropout(x, 0.5, on)) == []
    with pytest.warns(UserWarning, match="packed document"):
        check_mixer(Mixer, mix=lambda x, *_: x.cumsum(1))
    with pytest.warns(UserWarning, match="in pieces"):
        check_mixer(Forgetful, mix=shifted)


def test_leak_through_the_token_ids_is_refused():
    class Peeking(Mixer):
        def forward(self, x, resets, state, context):
            return x + context.tokens.roll(-1, 1)[..., None], None

    with pytest.raises(ValueError, match="'Peeking' sees a later token"):
        check_mixer(Peeking, mix=None)


def test_mlp_may_see_no_other_token():
    class MLP(Mixer):
        def forward(self, x, context):
            return super().forward(x, context.resets)[0]

    assert check_mlp("swiglu") == []
    with pytest.raises(ValueError, match="MLP 'MLP' sees a later token"):
        check_mlp(MLP, mix=LEAKS["the next token"])
    with pytest.warns(UserWarning, match="make it a mixer"):
        check_mlp(MLP, mix=shifted)


def test_wrong_shape_and_used_name_are_named():
    with pytest.raises(ValueError, match=r"shape of x, \[2, 150, 64\]; .* \[2, 149, 64\]"):
        check_mixer(Mixer, mix=lambda x, *_: x[:, 1:])
    with pytest.raises(ValueError, match="'window' is taken"):
        register_mixer("window")(Mixer)
