"""Loading and saving Hugging Face model folders: GPT-2, Llama, Mistral and Qwen.

Weights are read one parameter at a time, so no rank needs memory for the full model. Hugging Face's
libraries are imported inside functions, because the tools must run without them.
"""

import json
import shutil
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shardlab.errors import InputError
from shardlab.model.config import PRESETS, Config
from shardlab.model.gpt import GPT
from shardlab.model.hf_config import llama_settings, read_config, read_settings
from shardlab.model.meta import on_meta
from shardlab.model.weights import Weights

TOKENIZER_FILES = ("tokenizer.json", "vocab.json", "merges.txt", "tokenizer_config.json")
# The files that define how a model's text is tokenized, formatted and generated.
TEXT_FILES = (
    *TOKENIZER_FILES,
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "generation_config.json",
)
MAX_FILE_BYTES = 5 * 10**9  # the size limit of each weight file that we write

_MOE_CODE = "modeling_gpt2_moe.py"
_GPT2_MODULES = {
    "embed.tokens": "wte",
    "embed.positions": "wpe",
    "head.norm": "ln_f",
    "head.out": "lm_head",
    "norm1": "ln_1",
    "norm2": "ln_2",
    "attention.q": "attn.c_attn",
    "attention.k": "attn.c_attn",
    "attention.v": "attn.c_attn",
    "attention.out": "attn.c_proj",
    "mlp.up": "mlp.c_fc",
    "mlp.down": "mlp.c_proj",
}
_LLAMA_MODULES = {
    "embed.tokens": "model.embed_tokens",
    "head.norm": "model.norm",
    "head.out": "lm_head",
    "norm1": "input_layernorm",
    "norm2": "post_attention_layernorm",
    "attention.out": "self_attn.o_proj",
    **{f"attention.{x}": f"self_attn.{x}_proj" for x in "qkv"},
    **{f"attention.{x}_norm": f"self_attn.{x}_norm" for x in "qk"},
    **{f"mlp.{x}": f"mlp.{x}_proj" for x in ("gate", "up", "down")},
}
_Readers = dict[str, Callable[[], Tensor]]  # for each stored tensor, a function that reads it


def _hf_name(config: Config, name: str) -> str:
    """Return Hugging Face's name for one of our parameters."""
    modules, blocks = (_LLAMA_MODULES, "model.layers") if config.rope_base else (_GPT2_MODULES, "h")
    module, kind = name.rsplit(".", 1)
    if not module.startswith("blocks."):
        return f"{modules[module]}.{kind}"
    _, index, module = module.split(".", 2)
    return f"{blocks}.{index}.{modules.get(module, module)}.{kind}"


def _is_transposed(hf_key: str) -> bool:
    """Whether this is a matrix of GPT-2's Conv1D, which stores (in, out) instead of (out, in)."""
    return ".c_" in hf_key and hf_key.endswith("weight")


def locate(name: str | Path) -> Path:
    """Return a model's folder. `name` is a folder, or a name on the Hub, which is downloaded."""
    if Path(name).is_dir():
        return Path(name)
    from huggingface_hub import hf_hub_download, snapshot_download

    def fetch(*patterns: str) -> Path:
        return Path(snapshot_download(str(name), allow_patterns=list(patterns)))

    try:
        folder = Path(hf_hub_download(str(name), "config.json")).parent
        is_llama = read_config(folder).rope_base  # refuses an unsupported model early
        has_tokenizer = any((folder / file).exists() for file in TOKENIZER_FILES)
        if is_llama or not has_tokenizer or not _weight_files(folder):  # fetch what is missing
            folder = fetch("model*.safetensors", *TEXT_FILES)
        if not _weight_files(folder):
            folder = fetch("pytorch_model*.bin")
    except InputError:
        raise
    except Exception as error:  # the Hub's client has no common exception class
        raise InputError(
            f"model {str(name)!r} is not a folder, and the Hugging Face Hub did not supply it "
            f"({type(error).__name__}); check the name and the network, or use "
            + " or ".join(PRESETS)
        ) from error
    return folder


def _weight_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("model*.safetensors")) or sorted(folder.glob("pytorch_model*.bin"))


def _readers(folder: Path) -> _Readers:
    """Open a folder's weight files, memory-mapped if possible, without reading any tensor."""
    from safetensors import safe_open

    readers: _Readers = {}
    for path in _weight_files(folder):
        try:
            if path.suffix == ".safetensors":
                file = safe_open(path, "pt")
                keys, read = file.keys(), file.get_tensor
            else:
                is_zip = zipfile.is_zipfile(path)  # before 1.6, torch saved a bare stream
                stored = torch.load(path, "cpu", weights_only=True, mmap=is_zip)
                keys, read = list(stored), stored.__getitem__
        except Exception as error:  # unpickling a truncated file can raise almost anything
            raise InputError(f"{path} is damaged or cut short; fetch it again") from error
        readers |= {key.removeprefix("transformer."): partial(read, key) for key in keys}
    return readers


def _llama_readers(config: Config, readers: _Readers) -> _Readers:
    """Add the "model." prefix where it is missing, and refuse tensors that `GPT` would ignore."""
    named = {
        key if key.startswith(("model.", "lm_head.")) else f"model.{key}": read
        for key, read in readers.items()
    }
    known = {"lm_head.weight", *(_hf_name(config, name) for name in config.shapes())}
    for key in named.keys() - known:
        if not key.endswith("rotary_emb.inv_freq"):  # it is computed from the settings
            raise InputError(f"the weights include {key}, which config.json does not describe")
    return named


def read_weights(folder: Path) -> Weights:
    """Check that a folder has all the weights, and return a function that reads one by our name."""
    config, readers = read_config(folder), _readers(folder)
    shapes, hf_name = config.shapes(), partial(_hf_name, config)
    if config.rope_base:
        readers = _llama_readers(config, readers)
    if config.tied and "lm_head.weight" in readers:  # a tied pair is stored under either name
        readers.setdefault(hf_name("embed.tokens.weight"), readers["lm_head.weight"])
    for name in shapes:
        if hf_name(name) not in readers:
            raise InputError(f"{folder} has no weights for {hf_name(name)}; is it complete?")

    def read(name: str) -> Tensor:
        name = config.canonical(name)
        hf_key = hf_name(name)
        value = readers[hf_key]()
        if "c_attn" in hf_key:
            value = value.chunk(3, dim=-1)["qkv".index(name.split(".")[-2])]
        value = value.T if _is_transposed(hf_key) else value
        if value.shape != shapes[name]:
            raise InputError(f"{hf_key} in {folder} does not have the shape that config.json gives")
        return value

    return read


def stored_dtype(folder: Path) -> torch.dtype:
    """Return the dtype of the stored weights, judging by the token embedding."""
    return read_weights(folder)("embed.tokens.weight").dtype


def _write_settings(folder: Path, settings: dict[str, Any]) -> None:
    """Write config.json. Give the weights the same permissions: safetensors makes them private."""
    (path := folder / "config.json").write_text(json.dumps(settings, indent=2))
    for weights in _weight_files(folder):
        shutil.copymode(path, weights)


def load_model(name: str | Path) -> GPT:
    """Load a GPT-2, Llama, Mistral or Qwen, by Hub name or folder, in float32 on the CPU."""
    folder = locate(name)
    with on_meta():
        model = GPT(read_config(folder))
    weights = read_weights(folder)
    for key, param in model.named_parameters():
        value = torch.empty_like(param, device="cpu").copy_(weights(key))
        torch.utils.swap_tensors(param, torch.nn.Parameter(value))
    return model


load_gpt2 = load_model  # the name that lesson 06 uses


def save_model(
    config: Config,
    weights: Weights,
    folder: str | Path,
    end_of_text: int | None = None,
    *,
    dtype: torch.dtype = torch.float32,
    like: Path | None = None,
) -> None:
    """Write a folder that transformers' `AutoModelForCausalLM` can load.

    `weights` maps a parameter's name to its value, as `model.get_parameter` does. For a Llama-style
    model, `like` is the folder of the original model, whose config.json is kept.
    """
    from huggingface_hub import save_torch_state_dict

    def stored(name: str) -> Tensor:
        return weights(name).detach().to("cpu", dtype).contiguous()

    if not config.rope_base:
        return save_gpt2(config, stored, folder, end_of_text)
    settings = read_settings(like) if like else llama_settings(config, end_of_text)
    settings.pop("torch_dtype", None)  # the older name of "dtype"
    settings["dtype"] = str(dtype).removeprefix("torch.")
    Path(folder).mkdir(parents=True, exist_ok=True)
    tensors = {_hf_name(config, name): stored(name) for name in config.shapes()}
    save_torch_state_dict(tensors, folder, max_shard_size=MAX_FILE_BYTES)
    _write_settings(Path(folder), settings)


def save_gpt2(
    config: Config, weights: Weights, folder: str | Path, end_of_text: int | None = 50256
) -> None:
    """Write a GPT-2 folder, as `save_model` does, but keep the dtype of `weights`.

    transformers' GPT-2 has no experts, so the folder of an MoE model also gets the model's code.
    """
    from safetensors.torch import save_file

    family = ("norm", "rope_base", "mlp", "key_heads", "head_size", "qkv_bias", "bias")
    for field in (*family, "mlp_bias", "qk_norm"):
        if (value := getattr(config, field)) != getattr(Config, field):
            raise InputError(f"a GPT-2 folder cannot hold a model with {field}={value!r}")
    parts: dict[str, list[Tensor]] = {}
    for name in config.shapes():  # q, k and v come in that order, and are joined under one key
        hf_key, value = _hf_name(config, name), weights(name).detach().cpu()
        key = hf_key if hf_key.startswith("lm_head") else f"transformer.{hf_key}"
        parts.setdefault(key, []).append(value.T if _is_transposed(hf_key) else value)
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    tensors = {key: torch.cat(parts.pop(key), dim=-1).contiguous() for key in list(parts)}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    settings = {
        "model_type": "gpt2",
        "architectures": ["GPT2LMHeadModel"],
        "vocab_size": config.vocab,
        "n_positions": config.positions,
        "n_layer": config.layers,
        "n_embd": config.width,
        "n_head": config.heads,
        "n_inner": config.inner,
        "layer_norm_epsilon": config.norm_eps,
        "tie_word_embeddings": config.tied,
        "embd_pdrop": config.dropout,
        "resid_pdrop": config.dropout,
        "attn_pdrop": 0.0,
    }
    end = end_of_text if end_of_text in range(config.vocab) else None
    settings |= {"bos_token_id": end, "eos_token_id": end}
    if config.experts:
        shutil.copyfile(Path(__file__).with_name(_MOE_CODE), folder / _MOE_CODE)
        settings |= {
            "architectures": ["GPT2MoELMHeadModel"],
            "auto_map": {"AutoModelForCausalLM": "modeling_gpt2_moe.GPT2MoELMHeadModel"},
            "num_experts": config.experts,
            "num_experts_per_tok": config.top_k,
        }
    _write_settings(folder, settings)
