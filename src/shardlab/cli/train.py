"""`shardlab train`: checks the job, starts the ranks or is one of them, and shows the progress."""

import argparse
import os
import secrets
import signal
import sys
from collections.abc import Callable
from contextlib import closing
from dataclasses import fields, replace
from typing import Any

import torch.distributed as dist
from tqdm import tqdm

from shardlab import encoding
from shardlab.cli import device_flags, emulating, tracing
from shardlab.encoding import Notify
from shardlab.errors import InputError
from shardlab.model import PRESETS
from shardlab.parallel.precision import DTYPES
from shardlab.ranks import RankError, Run, init, send_message, slurm, torchrun
from shardlab.ranks.devices import DeviceRequest, join
from shardlab.ranks.elastic import Flags
from shardlab.trace import stopwatch
from shardlab.train import checkpoint, stopping
from shardlab.train.job import Settings, TrainingJob, prepare
from shardlab.train.layout import Layout
from shardlab.train.loop import Summary, train
from shardlab.train.optimizers import OPTIMIZERS
from shardlab.train.out_of_memory import OutOfMemory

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
    if args.out is None:
        raise InputError("give --out, a folder for the metrics, the plot and the checkpoint")
    layout = Layout(**given(Layout))
    is_rank = "RANK" in os.environ and "WORLD_SIZE" in os.environ
    if is_rank and int(os.environ["WORLD_SIZE"]) != layout.ranks:
        raise InputError(
            f"torchrun started {os.environ['WORLD_SIZE']} ranks, but pp × dp × cp × tp is "
            f"{layout.ranks}: make them equal"
        )
    traced, on_slurm_nodes = bool(args.trace), slurm.nodes() > 1 and not args.nnodes
    if traced and (is_rank or Flags.parse(flags).nodes > 1 or on_slurm_nodes):
        raise InputError(
            "--trace needs all ranks on one node, started by this command: run it without "
            "torchrun in front, and with --nnodes 1."
        )
    is_rank_0 = not is_rank or os.environ["RANK"] == "0"
    notify: Notify = print if is_rank_0 else lambda _: None
    settings, resume = given(Settings), bool(args.resume)
    job = prepare(args.out, layout, resume=resume, epochs=args.epochs, notify=notify, **settings)
    notify(
        f"{job.settings.model}: {job.config.parameters:,} parameters, {job.corpus.tokens:,} tokens "
        f"of text; {layout}"
    )
    with closing(_Progress(job)) as progress:
        try:
            is_alone = layout.ranks == 1 and not (flags or traced or slurm.on_login_node())
            if is_rank or is_alone:
                summary = _train_here(job, device_request, progress.step)
            else:
                launched = _train_under_torchrun(job, flags, device_request, progress, traced)
                summary = launched.results[0]
        except RankError as error:
            tracing.write(error.trace, args.trace)
            if progress.out_of_memory:
                raise OutOfMemory(progress.out_of_memory) from error
            print(f"{error}\nAdd --resume to continue from the last checkpoint.", file=sys.stderr)
            return 1
    if progress.bar is not None:
        _print_summary(job, summary)
    elif is_rank_0 and summary.tokens_per_second is None:
        print(
            f"{job.folder.path} is at step {job.settings.steps} already; raise --steps to continue."
        )
    if traced:
        print(stopwatch.table(launched.times))
        tracing.write(launched.trace, args.trace, launched.trace_is_cut)
    if summary.stopped_by:
        notify(f"Stopped by {signal.Signals(summary.stopped_by).name}. Add --resume to continue.")
    return summary.stopped_by and 128 + summary.stopped_by


class _Progress:
    """A bar that appears with the first step, in the process that receives the metrics."""

    def __init__(self, job: TrainingJob) -> None:
        self.steps = job.settings.steps
        self.bar: tqdm | None = None
        self.out_of_memory = ""

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()

    def step(self, row: dict) -> None:
        status = f"loss {row['loss']:.4f}, {row['tokens_per_second']:,.0f} tokens/s"
        for key, step in ("eval_loss_before", 0), ("eval_loss", row["step"]):
            if key in row:
                tqdm.write(f"step {step}: evaluation loss {row[key]:.4f}", file=sys.stdout)
        if self.bar is None:
            interval = 0.1 if sys.stdout.isatty() else 10  # a log file keeps every redraw
            where = {"initial": row["step"], "total": self.steps, "postfix": status}
            self.bar = tqdm(**where, unit="step", mininterval=interval, file=sys.stdout)
        else:
            self.bar.set_postfix_str(status, refresh=False)
            self.bar.update()

    def on_message(self, _rank: int, message: dict) -> None:
        """Rank 0 sends each step's metrics, and any rank may report that it is out of memory."""
        if "metrics" in message:
            self.step(message["metrics"])
        else:
            self.out_of_memory = message["out_of_memory"]


def _train_here(
    job: TrainingJob, device_request: DeviceRequest, report: Callable[[dict], object]
) -> Summary:
    device = join(device_request)
    try:
        summary = train(job, device, report)
    except InputError as error:
        # Every rank raises these. After an error of one rank's own, NCCL could hang here.
        if dist.get_world_size() == 1 or not isinstance(error, OutOfMemory):
            dist.destroy_process_group()
        raise
    dist.destroy_process_group()
    return summary


def _train_under_torchrun(
    job: TrainingJob,
    flags: list[str],
    device_request: DeviceRequest,
    progress: _Progress,
    traced: bool,
) -> Run:
    stop_file = job.folder.path / f".stop-{secrets.token_hex(4)}"

    def pass_on(number: int) -> None:
        stop_file.write_text(str(number))
        stopping.announce()

    # If torchrun gets the signal too, this is how many seconds it gives the ranks to save.
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "1800")
    try:
        with stopping.catching_signals(pass_on):
            run = torchrun(
                _rank,
                replace(job, stop_file=stop_file),
                ranks=job.layout.ranks,
                flags=flags,
                on_output=lambda rank, line: tqdm.write(f"[rank {rank}] {line}"),
                on_message=progress.on_message,
                backend=device_request.backend,
                share_gpu=device_request.share_gpu,
                referee=traced,
                memory=False,
            )
    finally:
        stop_file.unlink(missing_ok=True)
    if isinstance(run.results[0], InputError):
        raise run.results[0]
    return run


def _rank(job: TrainingJob) -> Summary | InputError:
    try:
        return train(job, init(), lambda row: send_message({"metrics": row}))
    except OutOfMemory as error:  # the other ranks may be waiting for this one, so stop the run
        send_message({"out_of_memory": str(error)})
        raise
    except InputError as error:  # every rank raises these together, and one line says it all
        return error


def _print_summary(job: TrainingJob, summary: Summary) -> None:
    from shardlab.show.training import loss_plot

    def megabytes(sizes: list[int]) -> str:
        low, high = (f"{size / 1e6:,.1f}" for size in (min(sizes), max(sizes)))
        return f"{low} MB" if low == high else f"{low} to {high} MB"

    rows = job.folder.read_metrics()
    losses = [row["loss"] for row in rows]
    evaluated = {0: rows[0]["eval_loss_before"]} if "eval_loss_before" in rows[0] else {}
    evaluated |= {int(row["step"]): row["eval_loss"] for row in rows if "eval_loss" in row}
    loss_plot({job.settings.model.replace("$", r"\$"): losses}, evaluated).save(job.folder.plot)
    ends = [f"{loss:.4f} at step {step}" for step, loss in evaluated.items()]
    evaluation = f"evaluation     {' to '.join(ends[:1] + ends[1:][-1:])}\n" if ends else ""
    mfu = "" if summary.mfu is None else f", MFU {summary.mfu:.1%} (causal count)"
    shared = ", shared: this shows correctness and not speed" if summary.shared else ""
    peak = "for the whole process" if summary.device == "CPU" else "of tensors"
    print(
        f"loss           {losses[0]:.4f} to {losses[-1]:.4f} in {len(losses)} steps\n"
        f"{evaluation}"
        f"speed          {summary.tokens_per_second:,.0f} tokens per second on "
        f"{job.layout.ranks} × {summary.device}{mfu}{shared}\n"
        f"memory/rank    {megabytes(summary.state_bytes)} of weights and optimizer; at the peak, "
        f"{megabytes(summary.peak_bytes)} {peak}\n"
        f"metrics        {job.folder.metrics}\n"
        f"plot           {job.folder.plot}\n"
        f"checkpoint     {checkpoint.latest(job.folder.checkpoints)}"
    )
