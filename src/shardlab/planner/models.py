"""Finding a model to plan: by its name, or in a Hugging Face `config.json`."""

import os
import re
from functools import partial
from pathlib import Path

from shardlab.errors import InputError
from shardlab.model import PRESETS, Config
from shardlab.model.hf_config import LLAMA_STYLE, parse_sizes, read_json

_llama = partial(Config, key_heads=8, tied=False, **LLAMA_STYLE)
_qwen3 = partial(_llama, vocab=151936, head_size=128, qk_norm=True)
_qwen3_moe = partial(_qwen3, key_heads=4, experts=128, top_k=8)

MODELS = {  # The `Config` of each well-known model, by name.
    **PRESETS,
    "gpt2": Config(vocab=50257, positions=1024, layers=12, width=768, heads=12),
    "gpt3": Config(vocab=50257, positions=2048, layers=96, width=12288, heads=96),
    "llama3-8b": _llama(vocab=128256, layers=32, width=4096, heads=32, inner=14336),
    "llama3-70b": _llama(vocab=128256, layers=80, width=8192, heads=64, inner=28672),
    "llama3-405b": _llama(vocab=128256, layers=126, width=16384, heads=128, inner=53248),
    "mixtral-8x7b": _llama(vocab=32000, layers=32, width=4096, heads=32, inner=14336, experts=8),
    "qwen3-0.6b": _qwen3(layers=28, width=1024, heads=16, inner=3072, tied=True),
    "qwen3-1.7b": _qwen3(layers=28, width=2048, heads=16, inner=6144, tied=True),
    "qwen3-4b": _qwen3(layers=36, width=2560, heads=32, inner=9728, tied=True),
    "qwen3-8b": _qwen3(layers=36, width=4096, heads=32, inner=12288),
    "qwen3-14b": _qwen3(layers=40, width=5120, heads=40, inner=17408),
    "qwen3-32b": _qwen3(layers=64, width=5120, heads=64, inner=25600),
    "qwen3-30b-a3b": _qwen3_moe(layers=48, width=2048, heads=32, inner=768),
    "qwen3-235b-a22b": _qwen3_moe(layers=94, width=4096, heads=64, inner=1536),
    # transformers' defaults for this type are the sizes of the released model.
    "deepseek-v3": parse_sizes({"model_type": "deepseek_v3"}, Path("config.json")),
}

# The parts of a Hub name that do not affect the sizes. Only these publishers are removed, so that a
# mistyped folder such as runs/gpt2 is not mistaken for a name.
_PUBLISHER = r"^(qwen/|deepseek-ai/|mistralai/|openai-community/|(meta-llama/)?(meta-)?)"
_EDITION = r"(-(base|instruct|thinking|671b|v0\.1|2507|0324))*$"
_SAME_SIZES = {"llama3.1": "llama3", "llama3.3": "llama3", "deepseekv3.1": "deepseekv3"}


def _normalize(name: str) -> str:
    """Reduce a name to its essentials: "llama38b" for meta-llama/Llama-3.1-8B-Instruct."""
    name = re.sub(r"[_ ]", "-", name.strip().lower())
    name = re.sub(_EDITION, "", re.sub(_PUBLISHER, "", name)).replace("-", "")
    for later, first in _SAME_SIZES.items():
        name = name.replace(later, first)
    return name


_BY_NORMALIZED_NAME = {_normalize(name): config for name, config in MODELS.items()}


def find_config(name: str | Path) -> Config:
    """Return the `Config` for a name in `MODELS`, a Hugging Face `config.json`, or its folder.

    A name may be spelled as on the Hub, in upper or lower case. If a file or a folder has that
    spelling, the file or folder is used. Nothing is downloaded.
    """
    if name in MODELS:
        return MODELS[str(name)]
    if not os.path.exists(name) and (named := _BY_NORMALIZED_NAME.get(_normalize(str(name)))):
        return named
    path = Path(name)
    try:
        path = path / "config.json" if path.is_dir() else path
        given = read_json(path)
    except OSError as error:
        raise InputError(
            f"cannot read {path} ({error.strerror}): give a config.json, its folder, or one of "
            + ", ".join(MODELS)
        ) from None
    return parse_sizes(given, path)
