"""`--cpu` and `--share-gpu`, for the commands that start ranks."""

import argparse

from shardlab.ranks.devices import DeviceRequest


def add(parser: argparse.ArgumentParser) -> "argparse._ActionsContainer":
    """Add the flags, and return their mutually exclusive group."""
    flags = parser.add_argument_group("where the ranks run").add_mutually_exclusive_group()
    flags.add_argument("--cpu", action="store_true", help="use gloo even where there are GPUs")
    flags.add_argument(
        "--share-gpu",
        action="store_true",
        help="use NCCL with fewer GPUs than ranks; this shows correctness and not speed",
    )
    return flags


def device_request(args: argparse.Namespace) -> DeviceRequest:
    return DeviceRequest.of("gloo" if args.cpu else None, args.share_gpu)
