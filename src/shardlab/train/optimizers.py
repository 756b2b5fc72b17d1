"""The choices of `--optimizer`: AdamW for everything, or Muon for the blocks' matrices."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from shardlab.errors import InputError
from shardlab.parallel.muon import ShardedMuon
from shardlab.train.layout import Layout
from shardlab.train.parallelize import moe_layers

OPTIMIZERS = ("adamw", "muon")


def check_optimizer(optimizer: str, layout: Layout) -> None:
    """Raise `InputError` if the optimizer is unknown, or cannot work under this layout."""
    if optimizer not in OPTIMIZERS:
        raise InputError(f"--optimizer must be {' or '.join(OPTIMIZERS)}, not {optimizer}")
    if optimizer == "muon" and layout.tp > 1:
        raise InputError(
            f"--optimizer muon needs full matrices, and --tp {layout.tp} shards them: use --zero "
            "or --pp in place of --tp, or start a run with --optimizer adamw"
        )


def block_matrices(model: Any) -> set[str]:
    """The names of what Muon updates: the blocks' matrices, and their stacks of experts."""
    chosen = {param for block in model.blocks for param in block.parameters() if param.ndim == 2}
    chosen |= {p for moe in moe_layers(model) for p in moe.experts.parameters() if p.ndim == 3}
    return {name for name, param in model.named_parameters() if param in chosen}


def make_optimizer(
    name: str, weight_decay: float, matrices: Collection[str], dtype: torch.dtype
) -> Callable[[dict[str, nn.Parameter]], Optimizer]:
    """Return a function that builds the named optimizer over the master weights."""
    if name == "muon":
        return partial(MuonAndAdamW, weight_decay=weight_decay, matrices=matrices, dtype=dtype)
    return partial(adamw, weight_decay=weight_decay)


def adamw(masters: dict[str, nn.Parameter], weight_decay: float) -> Optimizer:
    """AdamW with weight decay on the matrices, but not on biases and norms."""
    matrices = [master for master in masters.values() if master.ndim > 1]
    vectors = [master for master in masters.values() if master.ndim == 1]
    groups: list[dict] = [{"params": matrices}, {"params": vectors, "weight_decay": 0.0}]
    return torch.optim.AdamW(groups, weight_decay=weight_decay, fused=True)


class MuonAndAdamW(Optimizer):
    """Muon for the masters that `matrices` names, and AdamW for the rest, as one optimizer.

    `dtype` is the model's.
    """

    def __init__(
        self,
        masters: dict[str, nn.Parameter],
        weight_decay: float,
        matrices: Collection[str],
        dtype: torch.dtype,
    ) -> None:
        # Newton–Schulz in bf16, as torch has it, magnifies the last bit of a gradient's sum, so an
        # fp32 run would depend on its layout. And fp16 is for the GPUs that have no bf16.
        dtype = torch.float32 if dtype == torch.float16 else dtype
        chosen = [master for name, master in masters.items() if name in matrices]
        rest = {name: master for name, master in masters.items() if name not in matrices}
        # As a group, since a pipeline's rank may have no block, and torch refuses an empty list.
        self.muon = ShardedMuon([{"params": chosen}], weight_decay=weight_decay, dtype=dtype)
        self.adamw = adamw(rest, weight_decay)
        super().__init__([*self.muon.param_groups, *self.adamw.param_groups], {})
        self.state.update(self.muon.state)
        self.rounds = self.muon.rounds  # for `MasterWeights`

    def step(self) -> None:  # type: ignore[override]
        # We pass these on at each step, because `load_state_dict` replaces both.
        self.muon.state = self.adamw.state = self.state
        self.muon.param_groups = self.param_groups[:1]
        self.adamw.param_groups = self.param_groups[1:]
        self.muon.step()
        self.adamw.step()
