"""The textbook: one file for each parallel strategy, applied to a plain model from outside.

Each strategy's file starts with its equation and a plain version, which uses only torch. The
general version follows, and calls into `engine/` for what makes it fast and fit for any model.
Read `model/gpt.py` first, and then these files in order. Those in brackets can wait.

    collectives     rings and trees, built from sends and receives
    data            data parallelism
    precision       mixed precision             [formats, clipping]
    partition       a model split into stages
    pipeline        GPipe and 1F1B              [split_backward, pipedream, copies, paced]
    tensor          tensor parallelism          [vocab_loss, partial, shards]
    sequence        sequence parallelism
    ring, context   context parallelism         [all_to_all]
    expert          expert parallelism
    zero, zero3     ZeRO and FSDP
    muon            the Muon optimizer under ZeRO

`examples/mesh.py` combines them.
"""

import shardlab.torch_names  # noqa: F401
