"""`shardlab export`: a run's last checkpoint as a Hugging Face folder."""

import argparse
import sys
from pathlib import Path

from shardlab.parallel.precision import DTYPES
from shardlab.train.export import export
from shardlab.train.stopping import catching_signals


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", type=Path, help="the --out of `shardlab train`")
    add("folder", type=Path, help="a new folder for the model and its tokenizer")
    precision = "the weights' precision (default: the pretrained model's, or fp32)"
    add("--precision", choices=list(DTYPES), help=precision)


def run(args: argparse.Namespace) -> None:
    with catching_signals(lambda number: sys.exit(128 + number)):  # which lets it clean up
        saved = export(args.run, args.folder, DTYPES.get(args.precision))
    print(f"Wrote {saved.name} to {args.folder}, for transformers' AutoModelForCausalLM.")
