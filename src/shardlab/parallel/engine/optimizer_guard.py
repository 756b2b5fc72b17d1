"""Refusing an optimizer that needs full tensors, when it is given shards of them.

Adam and SGD update each element by itself, so they work on shards. Muon
orthogonalizes a full matrix, and the others here take norms or factors of one.
"""

import re
from functools import cache

import torch.distributed as dist
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from shardlab.errors import InputError

_NEEDS_WHOLE_TENSORS = re.compile(r"(?i:muon|adafactor|lbfgs|shampoo|soap)|LAMB|LARS|La(mb|rs)\b")


def _check(optimizer: Optimizer, *_: object) -> None:
    for kind in type(optimizer).__mro__:
        # A class in a script or notebook may be the user's own version for shards.
        is_from_a_library = kind.__module__.partition(".")[0] not in ("shardlab", "__main__")
        if is_from_a_library and _NEEDS_WHOLE_TENSORS.search(kind.__name__):
            params = (param for group in optimizer.param_groups for param in group["params"])
            cuts = (cut for param in params for cut in getattr(param, "cuts", ()))
            if any(dist.get_world_size(cut.group) > 1 for cut in cuts):
                raise InputError(
                    f"{kind.__name__} needs whole tensors, and would give wrong updates on this "
                    "rank's shards. Use AdamW, or under ZeRO shardlab.parallel.muon.ShardedMuon"
                )


@cache
def refuse_whole_tensor_optimizers() -> None:
    """Install the check, which then runs before every optimizer step in this process."""
    register_optimizer_step_pre_hook(_check)
