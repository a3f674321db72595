"""`AutoModelForSequenceClassification` is our classifier, in both directions."""

import pytest
import torch
from transformers import AutoModelForSequenceClassification, pipeline

import gatefuse
from comparison import assert_close
from model_folders import ARCHITECTURES, random_folder, row

TEXTS = ["the gate holds", "a", ""]


def chances(folder):
    rows = gatefuse.load(folder, "eager", "cpu").classify(TEXTS)
    return torch.tensor([list(each["probabilities"].values()) for each in rows])


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_gives_our_probabilities_with_any_padding(tmp_path, tokenizer, architecture):
    folder = random_folder(tmp_path / "model", architecture, labels="xyz")
    model = AutoModelForSequenceClassification.from_pretrained(folder)
    assert model.config.id2label == dict(enumerate("xyz"))
    for side in ("left", "right"):
        inputs = tokenizer(TEXTS, return_tensors="pt", padding=True, padding_side=side)
        assert_close(model(**inputs).logits.softmax(1), chances(folder))
        assert_close(model(inputs.input_ids).logits.softmax(1), chances(folder))
    with pytest.warns(UserWarning, match="max_length=32"):
        model(row("a" * 32))


def test_new_head_is_saved_so_that_both_load_it(folders, tokenizer):
    names = {0: "no", 1: "maybe", 2: "yes"}
    model = AutoModelForSequenceClassification.from_pretrained(folders["gated"], id2label=names)
    assert 0.01 < model.score.weight.std() < 0.04
    inputs = tokenizer(TEXTS, return_tensors="pt", padding=True)
    wanted = model(**inputs).logits.softmax(1)
    for folder in ("first", "second"):
        model.save_pretrained(folder), tokenizer.save_pretrained(folder)
        model = AutoModelForSequenceClassification.from_pretrained(folder)
        assert_close(model(**inputs).logits.softmax(1), wanted)
        assert_close(chances(folder), wanted)
    assert gatefuse.load("second").labels == list(names.values())


def test_head_of_another_kind_is_not_taken_for_our_classifier(folders, tokenizer):
    kind = {"num_labels": 2, "problem_type": "multi_label_classification"}
    model = AutoModelForSequenceClassification.from_pretrained(folders["gated"], **kind)
    model.save_pretrained("saved"), tokenizer.save_pretrained("saved")
    with pytest.raises(gatefuse.UserError, match="does not fit"):
        gatefuse.load("saved")


@pytest.mark.full
def test_pipeline_gives_our_labels(tmp_path):
    folder = random_folder(tmp_path / "model", labels="xyz")
    got = pipeline("text-classification", str(folder), device="cpu")(TEXTS, batch_size=3)
    best = chances(folder).max(1)
    assert [each["label"] for each in got] == ["xyz"[index] for index in best.indices]
    assert_close(torch.tensor([each["score"] for each in got]), best.values)
