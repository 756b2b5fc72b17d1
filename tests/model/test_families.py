"""One class is GPT-2, Llama and Mixtral, by the fields of its `Config`."""

from dataclasses import replace

import pytest
import torch
from torch import nn

from shardlab.errors import InputError
from shardlab.model import GPT, Block, Config, on_meta, save_gpt2, save_model
from shardlab.parallel.engine.layer_context import call_with_context

LLAMA = Config(
    vocab=50,
    positions=16,
    layers=2,
    width=24,
    heads=4,
    tied=False,
    inner=40,
    norm="rms",
    rope_base=500.0,
    mlp="swiglu",
    key_heads=2,
    head_size=8,
    qkv_bias=False,
    bias=False,
)


def test_a_llama_has_the_logits_of_transformers_at_any_positions(tmp_path):
    from transformers import LlamaForCausalLM

    torch.manual_seed(0)
    ours = GPT(LLAMA)
    for param in ours.parameters():
        param.detach().add_(0.3 * torch.randn_like(param))
    save_model(LLAMA, ours.get_parameter, tmp_path)
    theirs = LlamaForCausalLM.from_pretrained(tmp_path)
    assert LLAMA.parameters == theirs.num_parameters()
    tokens, positions = torch.randint(50, (2, 16)), torch.arange(32).view(2, 16) ** 2 % 37
    torch.testing.assert_close(ours(tokens), theirs(tokens).logits)
    mask = torch.ones_like(tokens)  # or transformers takes a jump for a new document
    expected = theirs(tokens, position_ids=positions, attention_mask=mask).logits
    torch.testing.assert_close(ours(tokens, positions), expected)


def test_llama_3_and_mixtral_have_their_published_sizes():
    llama = replace(LLAMA, vocab=128256, layers=32, width=4096, heads=32, key_heads=8, inner=14336)
    llama = replace(llama, head_size=None)
    assert llama.parameters == 8_030_261_248
    assert replace(llama, vocab=32000, experts=8).parameters == 46_702_792_704


def test_a_layer_gets_only_the_context_that_it_asks_for():
    class Old(Block):
        def forward(self, x):
            return x + 1

    class Curious(nn.Module):
        def forward(self, x, documents=None):
            return documents

    x = torch.zeros(())
    assert call_with_context(Old(LLAMA), x, positions=x) == 1
    assert call_with_context(Curious(), x, positions=x, documents=x + 7) == 7


def test_the_head_stays_tied_on_leaving_meta():
    with on_meta():
        model = GPT(replace(LLAMA, tied=True))
    model.to_empty(device="cpu")
    assert model.head.out.weight is model.embed.tokens.weight


@pytest.mark.parametrize(
    "change, says",
    [
        ({"key_heads": 3}, "3 KV heads do not divide 4"),
        ({"head_size": 7}, "even head size"),
        ({"norm": "batch"}, '"layer" or "rms"'),
        ({"mlp": "relu"}, '"gelu" or "swiglu"'),
    ],
)
def test_a_config_that_cannot_be_built_is_refused(change, says):
    with pytest.raises(InputError, match=says):
        replace(LLAMA, **change)


def test_a_llama_is_not_saved_as_a_gpt2(tmp_path):
    with pytest.raises(InputError, match="norm='rms'"):
        save_gpt2(LLAMA, GPT(LLAMA).get_parameter, tmp_path)
    assert not list(tmp_path.iterdir())
