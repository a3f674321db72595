"""The private names of torch and transformers that the models rely on still mean what they did."""

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM

import gatefuse.hf  # noqa: F401
from model_folders import random_folder


def test_transformers_marks_each_weight_that_it_has_loaded(tmp_path):
    """Without the mark, `initialize_weights` would replace a loaded weight with a random one."""
    model = AutoModelForCausalLM.from_pretrained(random_folder(tmp_path / "model"))
    assert all(weight._is_hf_initialized for weight in model.parameters())


@pytest.mark.parametrize(
    "name",
    [
        *("_tied_weights_keys", "_input_embed_layer", "_no_split_modules", "_init_weights"),
        *("_skip_keys_device_placement", "_keys_to_ignore_on_load_unexpected"),
        "_hf_peft_config_loaded",
    ],
)
def test_transformers_still_has_the_member_that_our_classes_set(name):
    assert hasattr(transformers.PreTrainedModel, name)


def test_torch_keeps_a_modules_hooks_where_fused_ops_look_for_them():
    tables = {name for name in vars(torch.nn.Linear(1, 1)) if name.endswith("ward_hooks")}
    tables |= {name for name in vars(torch.nn.Linear(1, 1)) if name.endswith("ward_pre_hooks")}
    assert tables == {
        f"_{way}_{pre}hooks" for way in ("forward", "backward") for pre in ("", "pre_")
    }
