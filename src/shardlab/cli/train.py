"""The arguments of `shardlab train`, which either trains or predicts a step."""

import argparse
from collections.abc import Callable
from dataclasses import fields
from typing import Any

from shardlab import encoding
from shardlab.cli import device_flags, emulating, tracing
from shardlab.model import PRESETS
from shardlab.parallel.precision import DTYPES
from shardlab.train.layout import Layout
from shardlab.train.optimizers import OPTIMIZERS
from shardlab.train.settings import Settings

TORCHRUN_FLAGS = (
    "--nnodes",
    "--nproc-per-node",
    "--node-rank",
    "--rdzv-backend",
    "--rdzv-endpoint",
    "--rdzv-id",
    "--rdzv-conf",
    "--master-addr",
    "--master-port",
    "--local-addr",
)


def _balance(text: str) -> tuple[int, ...]:
    try:
        return tuple(int(count) for count in text.strip("[] ").split(","))
    except ValueError:
        raise argparse.ArgumentTypeError("give the layers of each stage, as in 4,3,3,4") from None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def section(title: str, defaults: object) -> Callable[..., None]:
        group = parser.add_argument_group(title)

        def add(flag: str, kind: Any, metavar: str | None, text: str, **more: Any) -> None:
            default = getattr(defaults, flag[2:].replace("-", "_"), None)
            if kind is bool:
                more["action"] = "store_true"
            else:
                more |= {"type": kind, "metavar": metavar}
                text += "" if default is None else f" (default: {default})"
            # None marks a flag that was not given, which a resumed run takes from its record.
            group.add_argument(flag, default=None, help=text, **more)

        return add

    add = section("the job", Settings())
    add("--out", str, "DIR", "a folder for the metrics, the plot and the checkpoint")
    models = f"{', '.join(PRESETS)}, or Hugging Face's GPT-2, Llama, Mistral or Qwen"
    add("--model", str, "NAME|DIR", models)
    data = "text, conversations or tokens (default: Python's reference)"
    add("--data", str, "FILE", data, nargs="+")
    add("--encoding", str, "NAME", f"the encoding of those files, {encoding.HELP}")
    add("--steps", int, "N", "train up to this step")
    add("--epochs", float, "N", "in place of --steps: read the data this many times")
    add("--batch", int, "B", "sequences in the global batch")
    add("--seq", int, "S", "tokens in a sequence; for conversations, enough for the longest")
    masking = "pack sequences, and let no token attend to another document"
    add("--mask-documents", bool, None, masking)
    add("--eval-every", int, "N", "steps between evaluations, on --eval-data or documents held out")
    add("--eval-data", str, "FILE", "evaluation data, in any form that --data takes", nargs="+")
    muon = "muon updates the blocks' matrices, and leaves the rest to AdamW"
    add("--optimizer", str, "|".join(OPTIMIZERS), muon)
    add("--lr", float, "X", "the learning rate (default: 1e-3 for a preset, otherwise 5e-5)")
    warmup = "steps of warm-up, then cosine decay; 0 for a constant rate"
    add("--warmup", int, "N", f"{warmup} (default: 0 for a preset, otherwise 5%% of the steps)")
    add("--weight-decay", float, "X", "weight decay of the matrices")
    add("--clip", float, "X", "the largest gradient norm; 0 for no limit")
    add("--seed", int, "N", "the seed of the weights and of the data order")
    add("--precision", str, None, "16 bits come with fp32 master weights", choices=list(DTYPES))
    add("--save-every", int, "N", "steps between checkpoints; the last step is always saved")
    add("--save-minutes", float, "X", "the longest time between checkpoints; 0 for no limit")
    add("--resume", bool, None, "continue from the checkpoint in --out, in any layout")

    add = section("the layout, on pp × dp × cp × tp ranks", Layout())
    add("--pp", int, "N", "pipeline ranks")
    add("--schedule", str, "NAME|FILE.csv", "any that `shardlab schedule` takes")
    add("--chunks", int, "V", "stages per rank, for the interleaved schedules")
    add("--microbatches", int, "M", "microbatches per step (default: one per pp rank)")
    add("--balance", _balance, "4,3,3,4", "layers per stage, counting the embedding and the head")
    add("--recompute", bool, None, "run each block again in backward, to save activations")
    add("--dp", int, "N", "data-parallel ranks")
    add("--zero", int, "0..3", "ZeRO's stage, over the dp × cp ranks")
    add("--shard-size", int, "N", "HSDP: shard over N of those ranks, and replicate over the rest")
    add("--keep-gathered", bool, None, "neither reshard nor reduce between microbatches")
    add("--tp", int, "N", "tensor-parallel ranks")
    add("--sp", bool, None, "sequence parallelism among the tp ranks")
    add("--cp", int, "N", "context-parallel ranks")
    add("--ep", int, "N", "shard the experts over this many of the dp ranks")

    emulating.add(device_flags.add(parser))
    tracing.add(parser.add_argument_group("where the time goes"))

    nodes = parser.add_argument_group("several nodes: torchrun's own flags, passed on")
    for flag in TORCHRUN_FLAGS:
        nodes.add_argument(flag, metavar="X")


def run(args: argparse.Namespace) -> int:
    def given(kind: type) -> dict[str, Any]:
        values = {field.name: vars(args).get(field.name) for field in fields(kind)}
        return {name: value for name, value in values.items() if value is not None}

    device_request = device_flags.device_request(args)
    values = {flag: getattr(args, flag[2:].replace("-", "_")) for flag in TORCHRUN_FLAGS}
    flags = [f"{flag}={value}" for flag, value in values.items() if value is not None]
    if args.trace:
        tracing.check(args.trace)
    if args.emulate is not None:
        unused = [flag for flag, value in values.items() if value is not None]
        unused += [f"--{name}" for name in ("out", "resume", "epochs") if getattr(args, name)]
        return emulating.train(args, given(Layout), given(Settings), unused)
    from shardlab.cli import training  # `--emulate` must work without the packages that this needs

    return training.run(args, Layout(**given(Layout)), given(Settings), flags, device_request)
