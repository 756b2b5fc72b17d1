import json
import os
from dataclasses import replace
from fnmatch import fnmatch

import pytest
import torch
import torch.nn.functional as F

from shardlab.errors import InputError
from shardlab.model import (
    GPT,
    IGNORE,
    PRESETS,
    Config,
    MoE,
    load_gpt2,
    padded,
    paragraphs,
    save_gpt2,
    seeded,
    set_balance_weight,
    text_batch,
    token_loss,
)
from shardlab.model.huggingface import locate

SMALL = Config(vocab=50, positions=16, layers=2, width=24, heads=4)


def their_model(**options):
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"vocab_size": 50, "n_positions": 16, "n_layer": 2, "n_embd": 24, "n_head": 4}
    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, **options))
    for param in model.parameters():
        param.detach().add_(0.1 * torch.randn_like(param))  # no zero biases
    return model.eval()


@pytest.mark.parametrize("config", [SMALL, replace(SMALL, experts=3, tied=False, inner=40)])
def test_the_config_knows_every_name_and_shape(config):
    built = [(name, tuple(param.shape)) for name, param in GPT(config).named_parameters()]
    assert built == list(config.shapes().items())


def test_gpt2_has_its_published_size():
    assert Config(50257, 1024, 12, 768, 12).parameters == 124_439_808


def test_a_parameter_depends_only_on_the_seed_and_its_name():
    model, name = GPT(SMALL, seed=3), "blocks.1.attention.k.weight"
    assert torch.equal(model.get_parameter(name), seeded(SMALL, 3)(name))
    assert torch.equal(model.head.out.weight, seeded(SMALL, 3)("head.out.weight"))
    assert not torch.equal(model.get_parameter(name), seeded(SMALL, 4)(name))
    assert not torch.equal(model.get_parameter(name), model.blocks[1].attention.q.weight)


@pytest.mark.parametrize("options", [{}, {"tie_word_embeddings": False, "n_inner": 40}])
def test_logits_match_transformers_going_in_and_coming_out(tmp_path, options):
    theirs, tokens = their_model(**options), torch.randint(50, (2, 16))
    theirs.save_pretrained(tmp_path / "in")
    ours = load_gpt2(tmp_path / "in")
    torch.testing.assert_close(ours(tokens), theirs(tokens).logits)
    save_gpt2(ours.config, ours.get_parameter, tmp_path / "out")
    again = type(theirs).from_pretrained(tmp_path / "out")
    assert torch.equal(again(tokens).logits, theirs(tokens).logits)


@pytest.mark.parametrize("zipped", [True, False], ids=["zip", "before torch 1.6"])
def test_the_older_bin_format_loads_unless_it_is_cut_short(tmp_path, zipped):
    theirs, tokens = their_model(), torch.randint(50, (2, 16))
    theirs.config.save_pretrained(tmp_path)
    path = tmp_path / "pytorch_model.bin"
    torch.save(theirs.state_dict(), path, _use_new_zipfile_serialization=zipped)
    torch.testing.assert_close(load_gpt2(tmp_path)(tokens), theirs(tokens).logits)
    for length in 20_000, 300, 0:
        path.write_bytes(path.read_bytes()[:length])
        with pytest.raises(InputError, match="cut short"):
            load_gpt2(tmp_path)


def test_a_model_without_a_tokenizer_is_not_downloaded_in_both_formats(tmp_path, monkeypatch):
    def snapshot(name, allow_patterns):
        for file in "model.safetensors", "pytorch_model.bin":
            if any(fnmatch(file, pattern) for pattern in allow_patterns):
                (tmp_path / file).touch()
        return tmp_path

    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda name, file: tmp_path / file)
    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot)
    assert sorted(os.listdir(locate("some/model"))) == ["config.json", "model.safetensors"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "openai-community/gpt2"])
@torch.no_grad()
def test_logits_match_transformers_for_published_weights(name):
    from transformers import GPT2LMHeadModel

    tokens = torch.randint(50257, (2, 32), generator=torch.Generator().manual_seed(0))
    expected = GPT2LMHeadModel.from_pretrained(name)(tokens).logits
    torch.testing.assert_close(load_gpt2(name)(tokens), expected, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize(
    "settings, says",
    [
        ({"model_type": "gemma"}, "'gemma'"),
        ({"model_type": "gpt2", "activation_function": "relu"}, "activation_function=relu"),
        ({"model_type": "gpt2"}, "no weights"),
        ({"model_type": "gpt2", "n_layer": "12"}, "n_layer as '12'"),
        ([1, 2], "config.json"),
    ],
)
def test_a_folder_that_would_give_other_logits_is_refused(tmp_path, settings, says):
    (tmp_path / "config.json").write_text(json.dumps(settings))
    with pytest.raises(InputError, match=says):
        load_gpt2(tmp_path)


def test_the_mixture_equals_a_loop_over_tokens():
    torch.manual_seed(0)
    moe, x = MoE(replace(SMALL, experts=5)).double(), torch.randn(2, 3, 24).double()
    e = moe.experts
    for token, output in zip(x.flatten(0, 1), moe(x).flatten(0, 1)):
        expected = 0
        for gate, i in zip(*moe.router(token).softmax(-1).topk(2)):
            hidden = F.gelu(e.up_weight[i] @ token, approximate="tanh")
            expected += gate * (e.down_weight[i] @ hidden)
        torch.testing.assert_close(output, expected)


def test_backward_adds_the_balancing_loss_of_each_sequence():
    torch.manual_seed(0)
    moe, x = MoE(replace(SMALL, experts=5)).double(), torch.randn(2, 7, 24).double()
    loss = moe(x).sum()
    for probs in moe.router(x).softmax(-1):
        load = probs.topk(2).indices.flatten().bincount(minlength=5).double() / 14
        loss = loss + 0.3 * 5 * (load * probs.mean(0)).sum()
    (expected,) = torch.autograd.grad(loss, moe.router.weight)
    set_balance_weight(moe, 0.3)
    moe(x).sum().backward()
    torch.testing.assert_close(moe.router.weight.grad, expected)


def test_a_large_vocabulary_s_tiny_probabilities_all_count():
    logits = torch.full((1, 50257), -17.5).index_fill(1, torch.arange(16), 0).requires_grad_()
    token_loss(logits, torch.tensor([0])).backward()
    assert abs(logits.grad.double().sum()) < 5e-6  # with F.cross_entropy, 8e-5


def test_padding_adds_nothing_to_the_loss():
    model, rows = GPT(PRESETS["tiny"]), [paragraphs()[0].encode(), b"short"]
    tokens, targets = padded(rows, 12)
    assert (targets != IGNORE).sum(1).tolist() == [12, 4]
    apart = token_loss(model(tokens[:1]), targets[:1])
    apart += token_loss(model(tokens[1:, :4]), targets[1:, :4])
    torch.testing.assert_close(token_loss(model(tokens), targets), apart)


def test_a_batch_depends_on_the_step_and_its_targets_are_the_next_tokens():
    tokens, targets = text_batch(0, 3, 8)
    assert torch.equal(tokens[:, 1:], targets[:, :-1])
    assert torch.equal(tokens, text_batch(0, 3, 8)[0])
    assert not torch.equal(tokens, text_batch(1, 3, 8)[0])


@pytest.mark.parametrize(("dtype", "error"), [(torch.float64, 1e-12), (torch.bfloat16, 0.04)])
def test_rms_norm_is_torchs_and_saves_only_its_input_and_a_number_for_each_token(dtype, error):
    from shardlab.model.kernels import RMSNorm

    x, grad, weight = torch.randn(3, 5, 16, dtype=dtype, generator=torch.Generator().manual_seed(0))
    found, saved = [], []
    for kind in torch.nn.RMSNorm, RMSNorm:
        norm, x = kind(16, 1e-5, dtype=dtype), x.detach().requires_grad_()
        norm.weight.data, saved[:] = weight[0].clone(), []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            y = norm(x)
        found.append((y, *torch.autograd.grad(y, (x, norm.weight), grad)))
    torch.testing.assert_close(*found, atol=error, rtol=error)
    assert [tensor.numel() for tensor in saved] == [5 * 16, 16, 5]
