"""1F1B that never drains: PipeDream's weight stashing, and PipeDream-2BW's two versions.

Without a flush, a stage updates its weights while microbatches are in flight. A backward must use
the weights that its forward used, so older versions are kept until nothing needs them. Version n
is the weights after n updates. The two methods differ in one function: which version a microbatch
uses.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.func import functional_call

from shardlab.errors import InputError
from shardlab.parallel.pipeline import Pipeline
from shardlab.schedule import Action, generate


def newest_version(microbatch: int, rank: int, ranks: int, m: int) -> int:
    """PipeDream: the stage's newest version when the microbatch's forward pass starts."""
    return max(0, microbatch - (ranks - rank - 1)) // m


def previous_version(microbatch: int, rank: int, ranks: int, m: int) -> int:
    """2BW: on every stage, the version before the one that a flush would have given."""
    return max(0, microbatch // m - 1)


class VersionedStage(nn.Module):
    """A stage that runs microbatch i with version `version_of[i]`, and updates after every m."""

    def __init__(
        self, stage: nn.Module, optimizer: torch.optim.Optimizer, version_of: list[int], m: int
    ) -> None:
        super().__init__()
        self.stage, self.optimizer, self.version_of, self.m = stage, optimizer, version_of, m
        self.backwards_left = Counter(version_of)  # the backwards still to come, for each version
        self.forwards = self.updates = 0
        self.versions = {0: self._newest()}
        self.peak_versions = 1

    def _newest(self) -> dict[str, Tensor]:
        """New leaf tensors on the parameters' memory, which collect this version's gradients."""
        params = self.stage.named_parameters()
        return {name: param.data.requires_grad_(param.requires_grad) for name, param in params}

    def forward(self, x: Tensor) -> Tensor:
        weights = self.versions[self.version_of[self.forwards]]
        self.forwards += 1
        return functional_call(self.stage, weights, x)

    def after(self, action: Action) -> None:
        if action.kind == "B":
            version = self.version_of[action.microbatch]
            self.backwards_left[version] -= 1
            if (action.microbatch + 1) % self.m == 0:
                self._update(version)

    def _update(self, version: int) -> None:
        """Apply the gradient taken at `version` to the newest weights."""
        for name, param in self.stage.named_parameters():
            param.grad, self.versions[version][name].grad = self.versions[version][name].grad, None
        self.versions = {
            n: weights for n, weights in self.versions.items() if self.backwards_left[n]
        }
        if self.updates in self.versions:  # still needed, so the optimizer works on a copy
            for param in self.stage.parameters():
                param.data = param.data.clone()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.updates += 1
        self.versions[self.updates] = self._newest()
        self.peak_versions = max(self.peak_versions, len(self.versions))


class Trained(NamedTuple):
    losses: Tensor  # (steps,), on the last rank; 0 on the others
    peak_versions: int


def train_without_flush(
    stage: nn.Module,
    optimizer: torch.optim.Optimizer,
    inputs: Tensor,
    targets: Tensor,
    loss_fn: Callable[[Tensor, Tensor], Tensor],
    *,
    method: str,
    tokens: Sequence[float] | Tensor,
    boundary: Sequence[int],
    microbatches: int = 1,
    dtype: torch.dtype = torch.float32,
    group: ProcessGroup | None = None,
) -> Trained:
    """Train this rank's stage as PipeDream does. `inputs` and `targets` are (steps, batch, …).

    `method` is "stash", where each batch is one microbatch, or "2bw". `loss_fn` is a sum, and
    `tokens` has the divisor of each step's loss. The other arguments are as in `Pipeline.step`.
    """
    rank, ranks, m = dist.get_rank(group), dist.get_world_size(group), microbatches
    steps, batch = inputs.shape[:2]
    if method not in ("stash", "2bw"):
        raise InputError(f'the method is "stash" or "2bw", not {method!r}')
    if method == "stash" and m != 1:
        raise InputError('stashing updates after every backward: use 1 microbatch, or "2bw"')
    if method == "2bw" and (m < ranks or batch % m):
        raise InputError(
            f"2BW on {ranks} ranks needs {ranks} or more microbatches that divide the batch of "
            f"{batch}, not {m}"
        )
    if ranks > 1 and getattr(getattr(stage, "config", None), "tied", False):
        raise InputError("the first and last stages update at different times: untie the weights")

    version = newest_version if method == "stash" else previous_version
    version_of = [version(microbatch, rank, ranks, m) for microbatch in range(steps * m)]
    versioned = VersionedStage(stage, optimizer, version_of, m)
    # The whole run is a single 1F1B step, with the updates made between its actions.
    losses = Pipeline(generate("1f1b", ranks, steps * m), {rank: versioned}, group).step(
        inputs.flatten(0, 1),
        targets.flatten(0, 1),
        lambda output, labels: loss_fn(output, labels) / tokens[(versioned.forwards - 1) // m],
        tokens=1,
        boundary=boundary,
        dtype=dtype,
        after=versioned.after,
    )
    return Trained(losses.view(steps, m).sum(1), versioned.peak_versions)
