"""`shardlab lab`: copies the lessons to a working folder, and opens JupyterLab there."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

from shardlab.errors import InputError
from shardlab.notebook import lessons

LAB = lessons.ROOT / "autograder" / "lab"  # its README says what this does to Jupyter


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder",
        nargs="?",
        type=Path,
        default=lessons.WORKING_FOLDER,
        metavar="DIR",
        help="the working folder (default: %(default)s)",
    )
    parser.add_argument("--copy-only", action="store_true", help="do not open JupyterLab")
    parser.add_argument(
        "--update",
        action="store_true",
        help="put each lesson's newer release beside your copy, with your answers in it",
    )
    parser.add_argument(
        "--inline-figures",
        action="store_true",
        help="put figures in the cells' text, for Colab, which shows no attachments",
    )
    parser.add_argument("--no-browser", action="store_true", help="only print the address")
    parser.add_argument("--port", type=int, help="JupyterLab's port (default: the first free one)")


def run(args: argparse.Namespace) -> None:
    try:
        added = lessons.copy_missing(args.folder, args.inline_figures)
    except OSError as error:
        raise InputError(
            f"cannot write to {args.folder}: {error.strerror}. Name another folder."
        ) from None
    print(f"Your lessons are in {args.folder} ({len(added)} added).", flush=True)
    _prepare(args)
    if args.copy_only:
        return
    os.chdir(args.folder)
    command = [sys.executable, "-P", "-m", "jupyterlab", f"--ServerApp.root_dir={os.getcwd()}"]
    if args.no_browser:
        command.append("--no-browser")
    if args.port:
        command.append(f"--port={args.port}")
    if os.geteuid() == 0:  # as in a container
        command.append("--allow-root")
    # So that `!shardlab ...` in a cell finds this environment, activated or not.
    _put_first("PATH", Path(sys.executable).parent)
    _put_first("JUPYTER_PATH", LAB)
    _put_first("JUPYTER_CONFIG_PATH", LAB / "alone", LAB)
    os.execv(sys.executable, command)


def _prepare(args: argparse.Namespace) -> None:
    """Write the start page and the reference files, and report or fetch newer releases."""
    command = [sys.executable, "-P", "-m", "shardgrade.learner"]
    if args.update:
        command.append("--update")
    if args.inline_figures:
        command.append("--inline-figures")
    done = subprocess.run([*command, "--", args.folder], capture_output=True, text=True)
    print(done.stdout, end="", flush=True)
    if done.returncode:
        raise InputError(done.stderr.strip())


def _put_first(variable: str, *folders: Path) -> None:
    paths = [*map(str, folders), os.environ.get(variable, "")]
    os.environ[variable] = os.pathsep.join(filter(None, paths))
