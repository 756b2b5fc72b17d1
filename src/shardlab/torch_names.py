"""Make the collectives' new names work on every supported version of torch.

torch 2.13 renamed two collectives, and warns about their old names. Importing this module adds the
new names to an older torch. It also lets `deepcopy` copy a model that holds a process group. It
replaces nothing that torch already has.
"""

import torch.distributed as dist

BEFORE_2_13 = {
    "all_gather_single": "all_gather_into_tensor",
    "reduce_scatter_single": "reduce_scatter_tensor",
}

for new, old in BEFORE_2_13.items():
    if not hasattr(dist, new):
        setattr(dist, new, getattr(dist, old))

if not hasattr(dist.ProcessGroup, "__deepcopy__"):
    # A copy of a sharded model uses the same groups as the original.
    dist.ProcessGroup.__deepcopy__ = lambda group, memo: group  # type: ignore[attr-defined]
