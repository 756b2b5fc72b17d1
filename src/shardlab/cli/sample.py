"""`shardlab sample`: what a trained model writes after a prompt."""

import argparse
import sys
from functools import partial
from pathlib import Path

from shardlab.train.sampling import sample


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", type=Path, metavar="RUN|FOLDER", help="the --out of a run, or a model's folder")
    add("--prompt", required=True, metavar="TEXT", help="a question, or the start of a text")
    add("--length", type=int, default=100, metavar="N", help="the most new tokens (default: 100)")
    add("--temperature", type=float, default=0.0, metavar="X", help="default: 0, the likeliest")
    add("--seed", type=int, default=0, metavar="N", help="the seed, for a temperature above 0")
    add("--raw", action="store_true", help="continue the prompt, without the chat template")


def run(args: argparse.Namespace) -> None:
    options = {name: getattr(args, name) for name in ("length", "temperature", "seed", "raw")}
    notify = partial(print, file=sys.stderr)
    print(sample(args.source.expanduser(), args.prompt, notify=notify, **options))
