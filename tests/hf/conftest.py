import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

import gatefuse.hf  # noqa: F401
from model_folders import ARCHITECTURES, random_folder


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    parent = tmp_path_factory.mktemp("models")
    return {name: random_folder(parent / name, name) for name in ARCHITECTURES}


# The layers of `recurrent` are among those of the others.
@pytest.fixture(
    params=[
        pytest.param(name, marks=[pytest.mark.full] * (name == "recurrent"))
        for name in ARCHITECTURES
    ]
)
def folder(folders, request):
    return folders[request.param]


@pytest.fixture
def model(folder):
    return AutoModelForCausalLM.from_pretrained(folder)


@pytest.fixture
def gated(folders):
    """For what does not depend on the architecture."""
    return AutoModelForCausalLM.from_pretrained(folders["gated"])


@pytest.fixture
def tokenizer(folders):
    return AutoTokenizer.from_pretrained(folders["gated"])
