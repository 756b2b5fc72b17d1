"""A calculation for each lesson of part two."""

import math
import random

from shardgrade.problems.families.sizes import BILLION, draw_billions, draw_model
from shardgrade.problems.problem import Calculation, calculation, family


@family
def copied_key_heads(rng: random.Random) -> Calculation:
    model, key_heads = draw_model(rng), rng.choice([2, 4])
    h, p = model.width, 8
    head = model.layers * h * 128 * 2  # bytes of one head's matrix, in all blocks
    queries = 2 * model.heads / p * head  # the query and output projections
    split_head = queries + 2 * key_heads / p * head
    return calculation(
        f"A Llama has **{model.layers}** blocks with hidden size **{h:,}**. It has "
        f"**{model.heads}** query heads and **{key_heads}** KV heads, each of "
        f"size 128, and no biases. It is sharded by heads over **{p}** tensor-parallel ranks. In "
        "bf16, how much memory do the four matrices of attention take on one rank, in all blocks "
        "together?",
        measure="bytes",
        why="The query and output projections are sharded evenly. A head cannot be split, so "
        "each rank has a copy of one complete KV head, with its keys and its values.",
        working=f"{model.layers} * (2 * {model.heads} / {p} + 2) * 128 * {h} * 2 bytes",
        mistakes={
            "A rank needs a complete KV head, not a part of one.": split_head,
            "A rank needs only the KV head that its queries use.": queries + 2 * key_heads * head,
            "The output projection is missing.": queries / 2 + 2 * head,
        },
    )


@family
def bytes_between_nodes(rng: random.Random) -> Calculation:
    size, nodes, m = draw_billions(rng, 1, 30), rng.randint(3, 16), rng.randint(2, 8)
    whole, away = 2 * size * BILLION, (nodes - 1) / nodes
    return calculation(
        f"A model of **{size} billion** parameters trains under HSDP on **{nodes}** nodes of 8 "
        f"GPUs. It is sharded inside a node, and replicated across the nodes. A step has **{m}** "
        "microbatches, and the replicas sum their gradients once, in bf16, by ring all-reduces. "
        "How many bytes leave one node in a step?",
        measure="bytes",
        why="All-gathers and reduce-scatters stay inside the node. Each GPU all-reduces its shard "
        "across the nodes, and the 8 shards together are the full gradient.",
        working=f"2 * ({nodes} - 1) / {nodes} * {size} billion * 2 bytes",
        mistakes={
            "That is one GPU's shard. The node has 8 of them.": 2 * away * whole / 8,
            "An all-reduce sends the data twice.": away * whole,
            "Only the all-reduce leaves the node, and only once.": 3 * m * away * whole,
        },
    )


@family
def overlapped_gather(rng: random.Random) -> Calculation:
    p, matmul, message = rng.choice([4, 8]), 10 * rng.randint(5, 60), 10 * rng.randint(5, 60)
    slower = max(matmul, message)
    p_messages = (p * slower + matmul) / 1e6
    return calculation(
        f"**{p}** ranks pass their shards of an input around a ring, and multiply each shard. "
        f"One shard's matmul takes **{matmul} µs**, and sending one shard takes "
        f"**{message} µs**. A rank multiplies its own shard first. It sends a shard on as soon "
        "as it has it, during the matmul. How long does a rank take for all the shards?",
        measure="seconds",
        why="There are p - 1 messages, and each overlaps with a matmul, so the slower of the two "
        "sets the time. The last shard's matmul overlaps with no message.",
        working=f"(({p} - 1) * max({matmul}, {message}) + {matmul}) µs",
        mistakes={
            "That is with no overlap.": (p * matmul + (p - 1) * message) / 1e6,
            "The last shard must still be multiplied after it arrives.": (p - 1) * slower / 1e6,
            "The first matmul needs no message, so there are only p - 1.": p_messages,
        },
    )


@family
def checkpoint_interval(rng: random.Random) -> Calculation:
    gpus, hours = 512 * rng.randint(2, 64), 1000 * rng.randint(20, 80)
    save, restart = 5 * rng.randint(2, 24), rng.randint(3, 15)
    best = math.sqrt(2 * save * 3600 * hours / gpus)
    with_restart = best * math.sqrt(1 + 60 * restart / save)
    no_factor = best / 2**0.5
    return calculation(
        f"A job runs on **{gpus:,}** GPUs. Interruptions of any cause happen "
        f"once in **{hours:,} GPU-hours**. A save pauses training for **{save} s**, and a restart "
        f"takes **{restart} minutes**. By Young's rule, how long should it train between two "
        "saves?",
        measure="seconds",
        why="Divide the GPU-hours by the GPUs to get the time between failures. A restart "
        "takes the same time for any interval, so it does not affect the answer.",
        working=f"sqrt(2 * {save} s * {hours} h / {gpus})",
        mistakes={
            "That is for one GPU. The job fails far more often.": best * math.sqrt(gpus),
            "A failure loses half an interval on average, which gives a factor of 2.": no_factor,
            "The restart time is not part of the save time.": with_restart,
        },
    )


@family
def diloco_busy_share(rng: random.Random) -> Calculation:
    size, sites, rate = draw_billions(rng, 1, 20), rng.randint(3, 8), rng.choice([1, 2, 5, 10])
    step, local = rng.randint(10, 60) / 10, 50 * rng.randint(1, 10)
    sync = 2 * (sites - 1) / sites * 4 * size / (rate / 8)
    work = local * step
    return calculation(
        f"**{sites}** sites train a model of **{size} billion** parameters by DiLoCo. A local "
        f"step takes **{step} s**. Every **{local}** local steps, the sites sum their updates "
        f"in fp32 by a ring all-reduce, over links of **{rate} Gbit/s**, and nothing overlaps. "
        "What share of the time goes into local steps?",
        measure="share",
        why="A site sends 2(N - 1)/N of the model at each synchronization, and a byte has 8 bits.",
        working=f"{local} * {step} s / ({local} * {step} s + 2 * ({sites} - 1) / {sites} "
        f"* {size} billion * 4 bytes / {rate} Gbit/s)",
        mistakes={
            "The bandwidth is in bits, and not in bytes.": work / (work + sync / 8),
            "A number has 4 bytes, and an all-reduce sends it twice.": work / (work + sync / 2),
            "That is for synchronizing after every step.": step / (step + sync),
        },
    )


FAMILIES = {
    "16": (copied_key_heads,),
    "17": (bytes_between_nodes,),
    "18": (overlapped_gather,),
    "19": (checkpoint_interval,),
    "20": (diloco_busy_share,),
}
