"""Exporting a run's last checkpoint as a folder that transformers loads."""

import json
import shutil
from pathlib import Path

import torch
from safetensors import SafetensorError

from shardlab.data.corpus import load_loss_mask
from shardlab.data.vocabulary import END_OF_TEXT, Vocabulary, byte_tokenizer
from shardlab.errors import InputError
from shardlab.model import PRESETS, huggingface
from shardlab.train import checkpoint
from shardlab.train.job import RunFolder


def export(run: Path, target: Path, dtype: torch.dtype | None = None) -> Path:
    """Write the weights and the tokenizer to a new folder. Returns the checkpoint that it read.

    By default the weights have the precision that the pretrained model came in, or else fp32.
    """
    folder = RunFolder(run)
    settings, tokens = folder.read_record()
    model = settings.model
    saved = checkpoint.latest(folder.checkpoints)
    if saved is None:
        raise InputError(f"{run} has no checkpoint yet: finish it with shardlab train --resume")
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"{target} exists already: name a new folder")
    original = None if model in PRESETS else huggingface.locate(model)
    config, weights = checkpoint.describe(saved)[0], checkpoint.read_weights(saved)
    vocabulary = Vocabulary(config.vocab, original)
    dtype = dtype or (huggingface.stored_dtype(original) if original else torch.float32)
    # Written beside the target and then moved, so that a failure leaves no partial model. The
    # name is fixed, so that the next export clears what a killed one left.
    partial = target.absolute().with_name(f".{target.absolute().name}.partial")
    try:
        shutil.rmtree(partial, ignore_errors=True)
        huggingface.save_model(config, weights, partial, vocabulary.end, dtype=dtype, like=original)
        _write_tokenizer(partial, vocabulary, config.positions)
        if load_loss_mask(run / tokens) is not None:  # the template that it was trained with
            template = vocabulary.chat_tokenizer.get_chat_template()
            (partial / "chat_template.jinja").write_text(template, encoding="utf-8")
        partial.replace(target)
    except (OSError, SafetensorError) as error:
        raise InputError(
            f"could not write {target} ({error}): make room, or name another folder"
        ) from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return saved


def _write_tokenizer(folder: Path, vocabulary: Vocabulary, positions: int) -> None:
    if vocabulary.folder and not vocabulary.is_gpt2:
        for name in huggingface.TEXT_FILES:
            if (vocabulary.folder / name).exists():
                shutil.copyfile(vocabulary.folder / name, folder / name)
        return
    tokenizer = vocabulary.tokenizer or byte_tokenizer()
    options = {"tokenizer_class": "PreTrainedTokenizerFast", "model_max_length": positions}
    end = None if vocabulary.end is None else END_OF_TEXT
    options |= dict.fromkeys(("bos_token", "eos_token"), end)
    (folder / "tokenizer.json").write_text(tokenizer.to_str(), encoding="utf-8")
    (folder / "tokenizer_config.json").write_text(json.dumps(options, indent=2))
