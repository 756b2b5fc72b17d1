"""`shardlab schedule`: print, save or draw a schedule and its simulated step."""

import argparse
import json
from pathlib import Path
from typing import Any

from shardlab import encoding
from shardlab.errors import InputError
from shardlab.schedule import GENERATORS, Costs, Deadlock, Schedule, load, simulate, write_csv
from shardlab.schedule.search import search

_MAX_PRINTED = 2000  # actions; longer schedules need --json or --csv


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="NAME|FILE.csv|search", help=f"the names: {', '.join(GENERATORS)}")
    add("--ranks", type=int, metavar="P")
    add("--microbatches", type=int, metavar="M")
    add("--chunks", type=int, metavar="V", help="per rank, for interleaved and looped-bfs (2)")
    add("--encoding", metavar="NAME", help=f"of a file, {encoding.HELP}")
    add("--group", type=int, metavar="SIZE", help="microbatches in a group, for interleaved")
    add("--costs", default="", help="F=1,B=2,I=1,W=1,FB=3,p2p=0; F=18:16:21 is for each stage")
    add("--max-in-flight", type=int, metavar="COUNT", help="activations that a rank may hold")
    add("--time-limit", type=float, default=30, metavar="S", help="seconds for a search (30)")
    add("--json", action="store_true", help="print order, makespan, bubble and peak_in_flight")
    add("--csv", type=Path, metavar="FILE", help="save the schedule in torch's format")
    add("--plot", type=Path, metavar="FILE", help="draw the timeline as .png, .svg or .pdf")


def run(args: argparse.Namespace) -> None:
    costs = Costs.parse(args.costs)
    _check_outputs(args)
    try:
        schedule, search_info = _load_or_search(args, costs)
    except Deadlock as deadlock:
        _plot(deadlock.so_far.schedule, costs, args.plot)
        raise
    result = simulate(schedule, costs)
    peak = max(result.peak_in_flight)
    if args.max_in_flight is not None and peak > args.max_in_flight:
        raise InputError(
            f"{schedule.name} holds {peak} activations on rank {result.peak_in_flight.index(peak)} "
            f"and the limit is {args.max_in_flight}: raise it, or use `shardlab schedule search`"
        )
    if args.csv:
        write_csv(schedule, args.csv)
    _plot(schedule, costs, args.plot)

    if args.json:
        names = "makespan", "bubble", "idle_share", "peak_in_flight"
        results = {name: getattr(result, name) for name in names}
        print(json.dumps({"order": schedule.order, **results, **search_info}))
        return
    is_short = sum(map(len, schedule.rows)) <= _MAX_PRINTED
    print(schedule if is_short else "The schedule is too long to print: use --csv or --json.")
    print(f"makespan   {result.makespan:.10g}")
    print(f"bubble     {result.bubble:.4f} of busy time, {result.idle_share:.4f} of the step")
    print(f"in flight  {' '.join(map(str, result.peak_in_flight))}")
    if search_info:
        gap = f"not proved optimal; the optimum is at least {search_info['lower_bound']:.10g}"
        print(f"search     {'proved optimal' if search_info['proved'] else gap}")
        if schedule.name != "search":
            print(f"           this is {schedule.name}, which beat the search's own result")


def _load_or_search(args: argparse.Namespace, costs: Costs) -> tuple[Schedule, dict[str, Any]]:
    if args.source != "search":
        shape = args.ranks, args.microbatches, args.chunks, args.group
        return load(args.source, *shape, args.encoding), {}
    if args.ranks is None or args.microbatches is None:
        raise InputError("a search needs the numbers of ranks and of microbatches: give both")
    if args.chunks not in (None, 1) or args.group is not None:
        raise InputError("a search puts one stage on each rank: leave out --chunks and --group")
    found = search(args.ranks, args.microbatches, costs, args.max_in_flight, args.time_limit)
    return found.schedule, {"proved": found.proved, "lower_bound": found.lower_bound}


def _check_outputs(args: argparse.Namespace) -> None:
    """Check the output paths first, so that a typing mistake cannot waste a long search."""
    if args.plot and args.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"cannot draw {args.plot}: end its name in .png, .svg or .pdf")
    for path in filter(None, [args.csv, args.plot]):
        if path.is_dir() or not path.parent.is_dir():
            raise InputError(f"cannot write {path}: name a file in a folder that exists")


def _plot(schedule: Schedule, costs: Costs, path: Path | None) -> None:
    if path:
        from shardlab.show.schedule import timeline  # matplotlib takes a second to import

        try:
            timeline(schedule, costs).save(path)
        except OSError as error:
            raise InputError(f"cannot write {path}: {error.strerror}") from None
