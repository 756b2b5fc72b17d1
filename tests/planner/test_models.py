import json

import pytest
import torch

from shardlab.errors import InputError
from shardlab.model import GPT
from shardlab.model.config import block_parameters
from shardlab.model.hf_config import DEFAULTS, read_config
from shardlab.model.meta import on_meta
from shardlab.planner import MODELS, find_config
from shardlab.planner.counts import Counts

SMALL = {
    "vocab_size": 50,
    "hidden_size": 64,
    "intermediate_size": 40,
    "num_hidden_layers": 6,
    "num_attention_heads": 32,
}
LLAMA_LIKE = [kind for kind in DEFAULTS if kind != "gpt2"]
# Each family gets every change, since a field that its type ignores must be ignored here too.
CHANGES = [
    {},
    {"tie_word_embeddings": True},
    {"attention_bias": True},
    {"mlp_bias": True},
    {"num_key_value_heads": 2, "head_dim": 12, "attention_bias": True, "mlp_bias": True},
]
OWN_CHANGES = [
    ("gpt2", {"n_inner": 24, "tie_word_embeddings": False, "max_position_embeddings": 9}),
    ("llama", {"num_key_value_heads": None, "head_dim": None}),
    ("qwen2", {"num_key_value_heads": None, "num_attention_heads": 4}),
    ("mixtral", {"num_local_experts": 3, "num_experts_per_tok": 1}),
    ("mixtral", {"num_experts": 3}),
    ("qwen3_moe", {"num_experts": 9, "moe_intermediate_size": 10}),
    ("qwen3_moe", {"num_local_experts": 9}),
    ("qwen3_moe", {"num_experts": 0}),
    ("qwen3_moe", {"decoder_sparse_step": 4}),
    ("qwen3_moe", {"decoder_sparse_step": 7}),
    ("qwen3_moe", {"decoder_sparse_step": 2, "mlp_only_layers": [0, 1, 1, 5, 7, -1]}),
    ("deepseek_v3", {"q_lora_rank": None, "attention_bias": True}),
    ("deepseek_v3", {"first_k_dense_replace": 0, "n_shared_experts": 0}),
    ("deepseek_v3", {"first_k_dense_replace": 9}),
    ("deepseek_v3", {"num_local_experts": 16, "n_shared_experts": 2, "moe_intermediate_size": 6}),
    ("deepseek_v3", {"kv_lora_rank": 7, "qk_nope_head_dim": 6, "v_head_dim": 5}),
]


def qwen3(layers, width, heads, **more):
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "num_attention_heads": heads}
    return {"model_type": "qwen3", "num_key_value_heads": 8, "head_dim": 128} | sizes | more


# The sizes are those of torchtitan 0.3.0's models, and DeepSeek-V3's are transformers' defaults.
TIED, MOE = {"tie_word_embeddings": True}, {"model_type": "qwen3_moe", "num_key_value_heads": 4}
NAMED = {
    "qwen3-0.6b": qwen3(28, 1024, 16, intermediate_size=3072, **TIED),
    "qwen3-1.7b": qwen3(28, 2048, 16, intermediate_size=6144, **TIED),
    "qwen3-4b": qwen3(36, 2560, 32, intermediate_size=9728, **TIED),
    "qwen3-8b": qwen3(36, 4096, 32, intermediate_size=12288),
    "qwen3-14b": qwen3(40, 5120, 40, intermediate_size=17408),
    "qwen3-32b": qwen3(64, 5120, 64, intermediate_size=25600),
    "qwen3-30b-a3b": qwen3(48, 2048, 32, moe_intermediate_size=768, **MOE),
    "qwen3-235b-a22b": qwen3(94, 4096, 64, moe_intermediate_size=1536, **MOE),
    "deepseek-v3": {"model_type": "deepseek_v3"},
}


def written(folder, settings):
    text = settings if isinstance(settings, str) else json.dumps(settings)
    (folder / "config.json").write_text(text)
    return folder


def built_by_transformers(folder):
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        *({"model_type": kind} for kind in DEFAULTS),
        *({"model_type": kind} | SMALL | change for kind in LLAMA_LIKE for change in CHANGES),
        *({"model_type": kind} | SMALL | change for kind, change in OWN_CHANGES),
    ],
    ids=lambda settings: " ".join(f"{k}={v}" for k, v in settings.items() if SMALL.get(k) != v),
)
def test_a_file_gives_transformers_count_whatever_it_leaves_out(settings, tmp_path):
    model = built_by_transformers(written(tmp_path, settings))
    config, expected = find_config(tmp_path), model.num_parameters()
    assert config.parameters == expected
    model.config.save_pretrained(tmp_path)  # in full, and under transformers' own names
    assert find_config(tmp_path) == config


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMED)
def test_a_name_gives_transformers_count(name, tmp_path):
    expected = built_by_transformers(written(tmp_path, NAMED[name])).num_parameters()
    assert MODELS[name].parameters == expected


@pytest.mark.parametrize("name", NAMED)
def test_a_name_and_its_file_are_one_model(name, tmp_path):
    from_file = find_config(written(tmp_path, NAMED[name]))
    assert block_parameters(from_file) == block_parameters(MODELS[name])
    assert from_file.flops_per_token(64) == MODELS[name].flops_per_token(64)
    assert from_file.parameters == MODELS[name].parameters


@pytest.mark.parametrize(
    ("name", "billions", "active"),
    [("qwen3-30b-a3b", 31, 3), ("qwen3-235b-a22b", 235, 22), ("deepseek-v3", 671, 37)],
)
def test_total_and_active_parameters_are_the_published_ones(name, billions, active):
    counts = Counts(MODELS[name])
    assert round(counts.parameters / 1e9) == billions
    assert round(counts.flops_per_token(seq=0) / 6e9) == active


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        ("Qwen/Qwen3-8B", "qwen3-8b"),
        ("QWEN3_30B_A3B", "qwen3-30b-a3b"),
        ("Qwen/Qwen3-235B-A22B-Instruct-2507", "qwen3-235b-a22b"),
        ("qwen-3-0.6B-Base", "qwen3-0.6b"),
        ("deepseek-ai/DeepSeek-V3", "deepseek-v3"),
        ("deepseek_v3_671b", "deepseek-v3"),
        ("meta-llama/Meta-Llama-3-8B", "llama3-8b"),
        ("Llama-3.1-405B-Instruct", "llama3-405b"),
        ("mistralai/Mixtral-8x7B-v0.1", "mixtral-8x7b"),
        ("GPT-2", "gpt2"),
    ],
)
def test_a_name_may_be_spelled_as_on_the_hub(spelling, name):
    assert find_config(spelling) is MODELS[name]


@pytest.mark.parametrize("name", ["runs/gpt2", "qwen3-17b", "Qwen/Qwen3-VL-8B", "deepseek-v3.2"])
def test_a_name_that_is_only_near_is_refused(name):
    with pytest.raises(InputError, match=r"or one of tiny, .* deepseek-v3"):
        find_config(name)


def test_a_folder_wins_over_a_name_that_it_spells(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "Qwen3-8B").mkdir()
    written(tmp_path / "Qwen3-8B", NAMED["qwen3-8b"] | {"num_hidden_layers": 2})
    assert find_config("Qwen3-8B").layers == 2


@pytest.mark.parametrize("read", [find_config, read_config])
@pytest.mark.parametrize(
    ("kind", "key"),
    [
        ("gpt2", "tie_word_embeddings"),
        ("llama", "tie_word_embeddings"),
        ("llama", "mlp_bias"),
        ("qwen3", "attention_bias"),
    ],
)
def test_a_boolean_saved_as_text_is_refused_by_name(read, kind, key, tmp_path):
    with pytest.raises(InputError, match=f"{key} as 'false': it must be true or false"):
        read(written(tmp_path, {"model_type": kind, key: "false"} | SMALL))


@pytest.mark.parametrize(
    ("settings", "says"),
    [
        ("{", "not a model's config.json"),
        ("[]", "no JSON object"),
        ({"model_type": "t5"}, "knows gpt2, llama"),
        ({"model_type": "llama", "hidden_size": "wide"}, "hidden_size as 'wide'"),
        ({"model_type": ["llama"]}, "the planner knows"),
        ({"model_type": "gpt2", "add_cross_attention": True}, "only decoders"),
        ({"model_type": "qwen3_moe", "mlp_only_layers": "0,1"}, "mlp_only_layers as '0,1'"),
        ({"model_type": "qwen3_moe", "decoder_sparse_step": 0}, "decoder_sparse_step as 0"),
        ({"model_type": "deepseek_v3", "n_shared_experts": False}, "n_shared_experts as False"),
        ({"model_type": "deepseek_v3", "n_routed_experts": 0}, "no routed experts"),
        ({"model_type": "deepseek_v3", "kv_lora_rank": None}, "kv_lora_rank as None"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(settings, says, tmp_path):
    with pytest.raises(InputError, match=says):
        find_config(written(tmp_path, settings) / "config.json")


def test_gpt_builds_a_qwen3_moe_only_if_every_block_has_experts(tmp_path):
    settings = {"model_type": "qwen3_moe"} | SMALL
    assert not find_config(written(tmp_path, settings)).unbuilt
    mixed = find_config(written(tmp_path, settings | {"mlp_only_layers": [0]}))
    with on_meta(), pytest.raises(InputError, match="not built with dense blocks"):
        GPT(mixed)
