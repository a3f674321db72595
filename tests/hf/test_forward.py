"""One pass in transformers gives what our own model gives, whatever form the input takes."""

import pytest
import torch
from transformers import AutoModel, AutoModelForCausalLM, DynamicCache

import gatefuse
from comparison import assert_close
from model_folders import END, row

TEXT = row("the gate holds a")
TWO = torch.cat([row("the gate"), row("a scan")], dim=1)


def test_logits_loss_and_hidden_states_are_ours(folder, model):
    ours = gatefuse.load(folder, "eager", "cpu").model
    hidden, _ = ours(TWO, TWO == END)
    output = model(TWO, labels=TWO, output_hidden_states=True)
    assert_close(output.logits, ours.next_logits(TWO, TWO == END)[0])
    assert_close(output.loss, ours.loss(TWO[:, :-1], TWO[:, 1:], TWO[:, :-1] == END))
    assert_close(AutoModel.from_pretrained(folder)(TWO).last_hidden_state, hidden)
    first, second, _, last = output.hidden_states
    assert_close(first, ours.embedding_norm(ours.embedding(TWO)))
    x, residual, *_ = ours.blocks[0](first, None, TWO, TWO == END, None)
    assert_close(second, x + residual)
    assert_close(last, hidden)
    with torch.autocast("cpu", torch.bfloat16):
        wanted = ours.next_logits(TWO, TWO == END)[0]
        assert torch.equal(model(TWO, use_cache=False).logits, wanted)


def test_masked_tokens_are_not_seen_wherever_they_stand(model):
    text = TEXT[:, 1:]  # with no start token to hide a fault
    mask = torch.ones(3, text.shape[1] + 3, dtype=torch.bool)
    mask[0, :3] = mask[1, -3:] = mask[2, [2, 3, 9]] = False
    tokens = torch.randint(257, mask.shape).masked_scatter(mask, text.repeat(3, 1))
    logits = model(tokens, mask.long()).logits
    assert_close(logits[mask], model(text).logits[0].repeat(3, 1))


def test_embeddings_give_their_tokens_softmax_with_no_copies_and_a_hidden_prompt_is_named(model):
    with pytest.warns(UserWarning, match="add_special_tokens=False"):
        got = model(inputs_embeds=model.get_input_embeddings()(TWO)).logits
    logits = model.lm_head(model(TWO, output_hidden_states=True).hidden_states[-1])
    assert_close(got, logits.log_softmax(2) if model.pointer else logits)


def test_only_tokens_given_as_ids_are_copied_also_after_a_crop(gated):
    gated.pointer.gate_bias.data.fill_(-200)
    cache = gated(inputs_embeds=gated.embedding(row("ab"))).past_key_values
    gated(torch.tensor([[*b"cd"]]), cache=cache)
    for _ in range(2):
        logits = gated(torch.tensor([[*b"e"]]), cache=cache).logits[0, 0]
        assert bytes((logits > -100).nonzero()[:, 0].tolist()) == b"cde"
        assert logits.exp().sum().item() == pytest.approx(1)
        cache.crop(-1)


def test_long_padded_input_is_mixed_in_blocks_with_the_same_logits_and_gradients(
    gated, monkeypatch
):
    tokens, mask = torch.randint(5, (2, 40)), torch.rand(2, 40) < 0.8

    def results():
        output = gated(tokens, mask, labels=tokens)
        kept = gated(tokens, mask, logits_to_keep=torch.tensor([38, 2, 20])).logits
        assert_close(kept, output.logits[:, [38, 2, 20]])
        return output.logits, *torch.autograd.grad(output.loss, [*gated.parameters()])

    wanted = results()
    monkeypatch.setattr("gatefuse.models.pointer.QUERY_BLOCK", 3)
    for got, whole in zip(results(), wanted, strict=True):
        assert_close(got, whole, 1e-4)


def test_cache_of_the_headless_model_is_read_again_for_the_pointer(folders, gated):
    cache = AutoModel.from_pretrained(folders["gated"])(TEXT[:, :9]).past_key_values
    assert_close(gated(TEXT[:, 9:], cache=cache).logits, gated(TEXT).logits[:, 9:])


def test_positions_that_restart_separate_packed_documents(model):
    first, second = TEXT[:, 1:8], TEXT[:, 8:]
    positions = torch.cat([torch.arange(7), torch.arange(second.shape[1])])[None]
    wanted = torch.cat([model(first).logits, model(second).logits], dim=1)
    assert_close(model(TEXT[:, 1:], position_ids=positions).logits, wanted)


@pytest.mark.parametrize("name", ["past_key_values", pytest.param("cache", marks=pytest.mark.full)])
def test_pieces_with_a_cache_give_the_whole_despite_padding_between_them(model, name):
    tokens, mask = torch.randint(256, (2, 18)), torch.ones(2, 18, dtype=torch.long)
    mask[0, :5] = mask[1, 9:11] = 0
    cache, parts = DynamicCache(), []
    for start, stop in [(0, 3), (3, 8), (8, 9), (9, 13), (13, 14), (14, 18)]:
        parts.append(model(tokens[:, start:stop], mask[:, :stop], **{name: cache}).logits)
    wanted = model(tokens, mask, use_cache=False).logits
    assert_close(torch.cat(parts, dim=1)[mask == 1], wanted[mask == 1])


def test_cache_is_cropped_repeated_selected_and_reset(model):
    tokens = torch.randint(256, (2, 12))
    wanted, cache = model(tokens).logits, model(tokens[:, :10]).past_key_values
    cache.crop(-3)
    assert_close(model(tokens[:, 7:9], cache=cache).logits, wanted[:, 7:9])
    cache.batch_repeat_interleave(2)
    cache.batch_select_indices(torch.tensor([3, 0, 1]))
    assert_close(model(tokens[[1, 0, 0], 9:], cache=cache).logits, wanted[[1, 0, 0], 9:])
    cache.reset()
    assert_close(model(tokens, cache=cache).logits, wanted)


def test_mask_that_hides_a_cached_token_is_obeyed(gated):
    mask = (torch.arange(TEXT.shape[1]) != 4)[None]
    got = gated(TEXT[:, 6:], mask, cache=gated(TEXT[:, :6]).past_key_values).logits
    assert_close(got, gated(TEXT, mask).logits[:, 6:])


def test_output_is_a_tuple_or_only_the_last_logits_on_request(gated):
    output = gated(TEXT, labels=TEXT)
    loss, logits = gated(TEXT, labels=TEXT, use_cache=False, return_dict=False)
    assert_close(loss, output.loss)
    assert_close(gated(TEXT[:, :-1], shift_labels=TEXT[:, 1:]).loss, loss)
    assert_close(gated(TEXT, logits_to_keep=2).logits, logits[:, -2:])
    assert_close(gated(TEXT, logits_to_keep=torch.tensor([0, 3])).logits, logits[:, [0, 3]])


@pytest.mark.parametrize(
    "dtype",
    [
        torch.bfloat16,
        *(pytest.param(each, marks=pytest.mark.full) for each in (torch.half, torch.double)),
    ],
)
def test_other_dtypes_run_train_and_generate(folder, model, dtype):
    other = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    output = other(TEXT, labels=TEXT)
    assert output.logits.dtype == dtype
    assert_close(output.logits, model(TEXT).logits, 0.1)
    output.loss.backward()
    assert all(weight.grad.isfinite().all() for weight in other.parameters())
    new = other.generate(TEXT, max_new_tokens=3, output_logits=True, return_dict_in_generate=True)
    assert_close(new.logits[-1], other(new.sequences[:, :-1]).logits[:, -1], 0.1)


def foreign_cache():
    cache = DynamicCache()
    cache.update(torch.ones(1, 2, 3, 8), torch.ones(1, 2, 3, 8), 0)
    return cache


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"output_attentions": True}, "attention weights"),
        ({"is_causal": False}, "left to right"),
        ({"attention_mask": torch.ones(1, 1, 4, 4)}, "attention_mask must be"),
        ({"position_ids": torch.tensor([[0, 1, 5, 6]])}, "rise by one"),
        ({"position_ids": torch.arange(3)}, "position_ids must be"),
        ({"seq_idx": torch.tensor([[0, 0, 1, 1]])}, "also give position_ids"),
        ({"inputs_embeds": torch.ones(1, 4, 16)}, "either input_ids or"),
        ({"input_ids": torch.ones(1, 0, dtype=torch.long)}, "at least one token"),
        ({"cache": foreign_cache()}, "another model"),
        ({"cache": ()}, "DynamicCache"),
    ],
)
def test_what_it_cannot_honour_is_refused(gated, options, cause):
    with pytest.raises(ValueError, match=cause):
        gated(**{"input_ids": row("abc")} | options)
