"""Generating text from a run or a model's folder, with transformers, in one process."""

import tempfile
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from shardlab.data.corpus import load_loss_mask
from shardlab.data.vocabulary import read_tokenizer
from shardlab.encoding import Notify
from shardlab.errors import InputError
from shardlab.model import huggingface
from shardlab.model.hf_config import read_config
from shardlab.ranks import usable_gpus
from shardlab.train.export import export
from shardlab.train.job import RunFolder


def sample(
    source: Path,
    prompt: str,
    *,
    length: int = 100,
    temperature: float = 0.0,
    seed: int = 0,
    raw: bool = False,
    notify: Notify = print,
) -> str:
    """Return what the model writes after `prompt`. A chat model gets it as a user's message.

    That is a run that was trained on conversations, or a folder with a chat template. With
    `raw`, the prompt is continued as it is. A temperature of 0 takes the likeliest token.
    """
    if not prompt or length < 1 or not 0 <= temperature < float("inf"):
        raise InputError(
            "give a --prompt, a --length of 1 or more and a --temperature of 0 or more"
        )
    run = RunFolder(source)
    if not run.record.exists():
        if not (source / "config.json").exists():
            raise InputError(f"{source} is neither a run nor a model's folder: name one of those")
        return _generate(source, prompt, length, temperature, seed, raw, notify)
    raw = raw or load_loss_mask(source / run.read_record()[1]) is None
    with tempfile.TemporaryDirectory() as scratch:
        export(source, folder := Path(scratch, "model"), torch.float32)
        return _generate(folder, prompt, length, temperature, seed, raw, notify)


def _generate(
    folder: Path, prompt: str, length: int, temperature: float, seed: int, raw: bool, notify: Notify
) -> str:
    from transformers import AutoModelForCausalLM, AutoTokenizer, logging

    config = read_config(folder)
    huggingface.read_weights(folder)  # transformers would make up the weights that are missing
    read_tokenizer(folder)
    logging.disable_progress_bar()
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    if tokenizer.chat_template and not raw:
        messages = [{"role": "user", "content": prompt}]
        text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        ids = tokenizer.encode(text, add_special_tokens=False)
    else:
        ids = tokenizer.encode(prompt)
    if (positions_left := config.positions - len(ids)) < 1:
        raise InputError(
            f"the prompt has {len(ids)} tokens, and the model {config.positions} positions: "
            "shorten it"
        )
    kind: Any = AutoModelForCausalLM
    if config.experts:  # shardlab's own class, and not whatever code the folder holds
        kind = import_module("shardlab.model.modeling_gpt2_moe").GPT2MoELMHeadModel
    device = torch.device("cuda", gpus[0]) if (gpus := usable_gpus()) else torch.device("cpu")
    model = kind.from_pretrained(folder, dtype=torch.float32, trust_remote_code=False).to(device)
    torch.manual_seed(seed)
    tokens = torch.tensor([ids], device=device)
    sampling: dict[str, float | None] = {"temperature": temperature}
    if temperature == 0:  # transformers warns of a model's own settings that go unused
        sampling = {"temperature": None, "top_p": None, "top_k": None}
    written = model.generate(
        tokens,
        attention_mask=torch.ones_like(tokens),
        max_new_tokens=min(length, positions_left),
        do_sample=temperature > 0,
        pad_token_id=tokenizer.eos_token_id or 0,
        **sampling,
    )[0, len(ids) :]
    if len(written) == positions_left < length:
        notify(f"It stops at the model's {config.positions} positions.")
    return tokenizer.decode(written, skip_special_tokens=True)
