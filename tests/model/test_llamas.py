"""Hugging Face's Llama, Mistral and Qwen folders, in and out, against transformers itself."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from shardlab.errors import InputError
from shardlab.model import GPT, PRESETS, huggingface, load_model, positions_in, save_model
from shardlab.model.hf_config import read_config
from shardlab.trace import span
from shardlab.train import Layout, Trainer
from tests.support import refereed

SIZES = {"vocab_size": 50, "hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 64}
LLAMA_3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0}
LLAMA_3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 32}
MODELS = {
    "llama 3": ("llama", {"rope_parameters": LLAMA_3, "head_dim": 16, "tie_word_embeddings": True}),
    "llama with attention's biases": ("llama", {"attention_bias": True}),
    "llama with the MLP's biases": ("llama", {"mlp_bias": True, "num_key_value_heads": 4}),
    "mistral": ("mistral", {"sliding_window": 48, "head_dim": 4}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", {"head_dim": 10, "rms_norm_eps": 1e-3}),
}
TOKENS = torch.randint(50, (2, 48), generator=torch.Generator().manual_seed(0))
close = {"atol": 1e-4, "rtol": 0}


def saved(folder, name, dtype=torch.float32, **sizes):
    kind, options = MODELS[name]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | options | sizes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for param in model.parameters():
        param.detach().add_(0.3 * torch.randn_like(param))
    model.to(dtype).save_pretrained(folder, max_shard_size=5000)
    return load_in_transformers(folder)


def load_in_transformers(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values())
    return model


def changed(folder, **settings):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


@pytest.mark.quick_cases("llama with attention's biases")
@pytest.mark.parametrize("name", MODELS)
def test_logits_are_transformers_from_several_files_in_bf16_and_back(name, tmp_path, monkeypatch):
    expected = saved(tmp_path / "in", name, torch.bfloat16)
    assert len(list((tmp_path / "in").glob("*.safetensors"))) > 1
    ours = load_model(tmp_path / "in")
    assert ours.config.parameters == expected.num_parameters()
    torch.testing.assert_close(ours(TOKENS), expected(TOKENS).logits, **close)

    monkeypatch.setattr(huggingface, "MAX_FILE_BYTES", 5000)
    for like, dtype in (tmp_path / "in", torch.bfloat16), (None, torch.float32):
        out = tmp_path / str(dtype)
        save_model(ours.config, ours.get_parameter, out, dtype=dtype, like=like)
        files = list(out.glob("*.safetensors"))
        assert len(files) > 1 and {t.dtype for t in load_file(files[0]).values()} == {dtype}
        assert (
            type(load_in_transformers(out)) is type(expected)
            and load_model(out).config == ours.config
        )
        torch.testing.assert_close(load_in_transformers(out)(TOKENS).logits, ours(TOKENS), **close)


def test_the_older_spelling_of_rope_is_read(tmp_path):
    expected = saved(tmp_path, "llama 3")
    scaling = {key: value for key, value in LLAMA_3.items() if key != "rope_theta"}
    changed(tmp_path, rope_parameters=None, rope_theta=500, rope_scaling=scaling)
    torch.testing.assert_close(load_model(tmp_path)(TOKENS), expected(TOKENS).logits, **close)


def test_the_preset_goes_out_as_a_llama(tmp_path):
    model = GPT(PRESETS["tiny-llama"])
    save_model(model.config, model.get_parameter, tmp_path)
    torch.testing.assert_close(
        load_in_transformers(tmp_path)(TOKENS).logits, model(TOKENS), **close
    )


@pytest.mark.parametrize(
    "settings, says",
    [
        ({"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ({"rope_scaling": {"type": "yarn", "factor": 4}}, "rope_type='yarn'"),
        ({"rope_parameters": {"rope_type": "linear", "factor": 2}}, "rope_type='linear'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"architectures": ["Qwen2ForSequenceClassification"]}, "SequenceClassification"),
        ({"model_type": "qwen3_moe"}, "'qwen3_moe'"),
        ({"model_type": "llama"}, "_proj.bias, which config.json does not describe"),
        ({"num_hidden_layers": 3}, "no weights for model.layers.2"),
        ({"intermediate_size": 41}, "does not have the shape"),
        ({"rms_norm_eps": "small"}, "rms_norm_eps"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_built_is_refused_by_name(settings, says, tmp_path):
    saved(tmp_path, "qwen2")
    changed(tmp_path, **settings)
    with pytest.raises(InputError, match=says):
        load_model(tmp_path)


def test_a_sequence_on_which_a_sliding_window_would_act_is_refused(tmp_path):
    saved(tmp_path, "mistral", sliding_window=47)
    model = load_model(tmp_path)
    for use in lambda: model(TOKENS), lambda: Layout().fit(model.config, 2, 48):
        with pytest.raises(InputError, match="sliding_window of 47"):
            use()


def test_weights_stored_without_the_heads_prefix_are_found(tmp_path):
    expected = saved(tmp_path / "whole", "qwen2")
    expected.config.save_pretrained(tmp_path)
    save_file(expected.model.state_dict(), tmp_path / "model.safetensors")
    torch.testing.assert_close(load_model(tmp_path)(TOKENS), expected(TOKENS).logits, **close)


@pytest.mark.parametrize(
    "layout",
    [Layout(dp=4, zero=3), pytest.param(Layout(pp=2, tp=2), marks=pytest.mark.extended)],
    ids=str,
)
def test_no_rank_holds_the_whole_model_while_it_loads(layout, tmp_path):
    saved(tmp_path, "qwen3", num_hidden_layers=8, intermediate_size=200)
    config = read_config(tmp_path)

    def load():
        with span("load"):
            weights = huggingface.read_weights(tmp_path)
            Trainer(config, layout, torch.device("cpu"), batch=4, seq=8, weights=weights)

    assert max(refereed(load, ranks=4).trace.peak_memory) < 0.4 * 4 * config.parameters


@pytest.mark.parametrize("preset", ["tiny", "tiny-llama"])
def test_a_packed_document_gets_the_logits_that_it_gets_alone(preset):
    model, lengths = GPT(PRESETS[preset]).double(), [1, 30, 17]
    documents = torch.tensor([[7] + [3] * 30 + [-1] * 17])
    assert positions_in(documents)[0].tolist() == [i for n in lengths for i in range(n)]
    alone = torch.cat([model(part) for part in TOKENS[:1].split(lengths, 1)], 1)
    torch.testing.assert_close(model(TOKENS[:1], documents=documents), alone)
