"""A plain GPT with no parallelism in it, its weights, and some text to train on."""

from shardlab.model.config import PRESETS, Config, RopeScaling
from shardlab.model.documents import positions_in
from shardlab.model.gpt import (
    GPT,
    IGNORE,
    MLP,
    Attention,
    Block,
    Embed,
    Head,
    Rotary,
    causal_attention,
    token_loss,
)
from shardlab.model.huggingface import load_gpt2, load_model, save_gpt2, save_model
from shardlab.model.meta import on_meta
from shardlab.model.moe import Dispatcher, Experts, MoE, set_balance_weight
from shardlab.model.sample import default_text, padded, paragraphs, text_batch
from shardlab.model.shared import shared_input
from shardlab.model.weights import Weights, seeded

__all__ = [
    "GPT",
    "IGNORE",
    "MLP",
    "PRESETS",
    "Attention",
    "Block",
    "Config",
    "Dispatcher",
    "Embed",
    "Experts",
    "Head",
    "MoE",
    "RopeScaling",
    "Rotary",
    "Weights",
    "causal_attention",
    "default_text",
    "load_gpt2",
    "load_model",
    "on_meta",
    "padded",
    "paragraphs",
    "positions_in",
    "save_gpt2",
    "save_model",
    "seeded",
    "set_balance_weight",
    "shared_input",
    "text_batch",
    "token_loss",
]
