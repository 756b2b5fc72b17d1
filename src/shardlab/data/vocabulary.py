"""A model's tokenizer, and the special tokens that it puts around a document."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from shardlab.data.chat import PLAIN_TEMPLATE
from shardlab.errors import InputError
from shardlab.model.hf_config import read_settings

END_OF_TEXT = "<|endoftext|>"


@dataclass(frozen=True)
class Vocabulary:
    """The vocabulary of the model in `folder`. Without a folder, each byte is a token."""

    size: int
    folder: Path | None = None

    @cached_property
    def is_gpt2(self) -> bool:
        """A GPT-2's tokenizer is read without transformers, which takes seconds to import."""
        return self.folder is not None and read_settings(self.folder).get("model_type") == "gpt2"

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        if self.folder is None:
            return None
        if self.is_gpt2:
            return read_tokenizer(self.folder)
        return self.chat_tokenizer.backend_tokenizer

    @cached_property
    def chat_tokenizer(self) -> Any:
        """The transformers tokenizer. If the model has no chat template, it gets a plain one."""
        from transformers import AutoTokenizer, PreTrainedTokenizerFast

        if self.folder is None:
            tokenizer = PreTrainedTokenizerFast(tokenizer_object=byte_tokenizer())
        else:
            read_tokenizer(self.folder)  # check first: transformers would create an empty one
            with _unreadable_as_input_error(self.folder):
                tokenizer = AutoTokenizer.from_pretrained(self.folder, trust_remote_code=False)
            tokenizer.backend_tokenizer.no_truncation()
            tokenizer.backend_tokenizer.no_padding()
        tokenizer.chat_template = tokenizer.chat_template or PLAIN_TEMPLATE
        return tokenizer

    @cached_property
    def end(self) -> int | None:
        """The token after each document, if the model has one."""
        if self.tokenizer is None:
            return None
        end = self.tokenizer.token_to_id(END_OF_TEXT)
        return end if end is not None or self.is_gpt2 else self.chat_tokenizer.eos_token_id

    @cached_property
    def begin(self) -> list[int]:
        """The token before each document, if the model's tokenizer adds one, as Llama's does."""
        if self.folder is None or self.is_gpt2:
            return []
        first = self.chat_tokenizer.encode("a")[:1]
        return first if first == [self.chat_tokenizer.bos_token_id] else []


@contextmanager
def _unreadable_as_input_error(folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # `tokenizers` raises nothing narrower
        raise InputError(
            f"{folder} has no readable tokenizer.json, nor vocab.json and merges.txt: save the "
            "model's tokenizer there too"
        ) from error


def read_tokenizer(folder: Path) -> Tokenizer:
    with _unreadable_as_input_error(folder):
        if (folder / "tokenizer.json").exists():
            tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        else:
            files = (str(folder / name) for name in ("vocab.json", "merges.txt"))
            tokenizer = _byte_level(models.BPE.from_file(*files))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def byte_tokenizer() -> Tokenizer:
    """Return the presets' tokenizer, in which each byte is a token, in Hugging Face's format.

    That format names each byte by a character. A printable byte is its own character, and the other
    bytes take the characters above 255, in order.
    """
    letters = sorted(map(ord, pre_tokenizers.ByteLevel.alphabet()))
    stand_ins = (code for code in letters if code > 255)
    vocab = {chr(byte if byte in letters else next(stand_ins)): byte for byte in range(256)}
    return _byte_level(models.BPE(vocab, []))


def _byte_level(model: models.Model) -> Tokenizer:
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer
