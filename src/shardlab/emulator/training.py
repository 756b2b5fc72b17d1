"""Emulate one step of shardlab's `Trainer`."""

from dataclasses import replace
from functools import partial

import torch
import torch.distributed as dist

from shardlab.emulator import Emulation, emulate
from shardlab.errors import InputError
from shardlab.hardware import Cluster
from shardlab.model import Config
from shardlab.parallel.precision import DTYPES
from shardlab.ranks import init
from shardlab.trace import span
from shardlab.train import Layout, Trainer
from shardlab.train.optimizers import check_optimizer


def emulate_training(
    config: Config,
    layout: Layout,
    cluster: Cluster,
    *,
    batch: int,
    seq: int,
    precision: str = "bf16",
    mask_documents: bool = False,
    optimizer: str = "adamw",
    timeout: float | None = None,
) -> Emulation:
    """Predict one training step of the model `config` under `layout` on `cluster`.

    The step has `batch` sequences of `seq` tokens in total. It is a step in the middle of a run, so
    the optimizer's state already exists.
    """
    if layout.ranks != cluster.gpus:
        raise InputError(
            f"pp × dp × cp × tp is {layout.ranks:,}, and the cluster has {cluster.gpus:,} GPUs: "
            "make them equal"
        )
    if precision == "bf16" and not cluster.has_bf16:
        raise InputError(f"a {cluster.kind.upper()} has no bf16: use --precision fp16")
    config.shapes()  # these three raise here the errors that every rank would raise
    layout.fit(config, batch, seq)
    check_optimizer(optimizer, layout)
    dtype = DTYPES[precision]
    make_trainer = partial(
        Trainer, config, layout, batch=batch, seq=seq, dtype=dtype, clip=1.0, optimizer=optimizer
    )
    arguments = make_trainer, (batch // layout.dp, seq), mask_documents
    run = emulate(_step, *arguments, cluster=cluster, uniform=True, timeout=timeout)
    # The tokens and the model are known here, so nothing need be inferred.
    tokens, peak = batch * seq, cluster.fp32_tflops if precision == "fp32" else cluster.tflops
    mfu = tokens * config.flops_per_token(seq) / (run.seconds * cluster.gpus * 1e12 * peak)
    return replace(run, tokens=tokens, mfu=mfu, peak_tflops=peak, different_batches=None)


def _step(make_trainer: partial[Trainer], shape: tuple[int, int], mask_documents: bool) -> None:
    trainer = make_trainer(init())
    # Adam makes its moments in its first step. This is far quicker than a whole step to warm up.
    for name, master in trainer.optimizer.masters.items():
        if name not in trainer.muon_matrices:  # Muon has its momentum from the start
            master.grad = torch.empty_like(master, dtype=master.grad_dtype)
            trainer.optimizer.optimizer.step()
            master.grad = None
    tokens = torch.zeros(shape, dtype=torch.int64)
    dist.barrier()  # some stages take longer to set up
    trainer.gather_weights(overlap=True)  # as the step before would
    with span("step"):
        documents = tokens.clone() if mask_documents else None
        trainer.step(tokens, tokens.clone(), 1e-4, documents, overlap=True)
