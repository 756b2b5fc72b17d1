"""Reading and writing schedules as CSV, in torch's format or as spreadsheets save it."""

import csv
import re
import sys
from functools import partial
from pathlib import Path

from shardlab.encoding import decode
from shardlab.errors import InputError
from shardlab.schedule.actions import MAX_ACTIONS, Schedule, ScheduleError, Slot, parse_slot
from shardlab.schedule.generators import GENERATORS, check_name, generate
from shardlab.schedule.simulator import validate

# Outside brackets, no action contains a quote or a delimiter, so one pattern finds the cells in
# every dialect. `csv.Sniffer` fails on rows of unequal length, and on the ";" inside a pair.
_CELL = re.compile(r"\([^()]{0,60}\)\w*|[^\s,;|\"'=\u200b\ufeff\x1a]+")
_LIKE_AN_ACTION = re.compile(r"\(?\s*\d+[A-Z_]+\d+(\s*;.*)?", re.IGNORECASE)
_LABEL = re.compile(r"[\s\"']*(?:rank[ _]*)?([0-9]{1,9})[\s\"']*[,;:|\t]", re.IGNORECASE)
# torch can also dump its messages and FSDP's steps. We skip them: our runtime derives its own.
_NOT_COMPUTE = re.compile(r"\d+(?:(?:SEND|RECV)_[FB]\d+|UNSHARD|RESHARD|REDUCE_GRAD)")


def load(
    source: str,
    ranks: int | None = None,
    microbatches: int | None = None,
    chunks: int | None = None,
    group: int | None = None,
    encoding: str | None = None,
) -> Schedule:
    """Return a validated schedule. `source` is the name of a generator or the path of a CSV file.

    A file must have the numbers of ranks, microbatches and chunks that are given.
    """
    name, path = source.lower(), Path(source)
    if name in GENERATORS or not (path.suffix or path.exists()):
        check_name(name)
        if ranks is None or microbatches is None:
            raise InputError(f"{source} needs the numbers of ranks and of microbatches: give both")
        return generate(name, ranks, microbatches, chunks, group)
    schedule = read_csv(source, encoding)
    if group is not None:
        raise InputError(f"{source} fixes its own order: leave the group out")
    for what, asked, found in [
        ("ranks", ranks, schedule.ranks),
        ("microbatches", microbatches, schedule.microbatches),
        ("chunks per rank", chunks, max(map(len, schedule.placement))),
    ]:
        if asked not in (None, found):
            raise InputError(f"{source} has {found} {what}, not {asked}: ask for {found}")
    return validate(schedule)


def read_csv(path: str | Path, encoding: str | None = None) -> Schedule:
    """Read a schedule with one line per rank, without validating it.

    Any delimiter is accepted. These are skipped: empty cells and lines, a title, a header, comments
    after `#`, and a first column of rank numbers.
    """
    rows: list[tuple[Slot, ...]] = []
    labels: list[int] = []
    for number, line in enumerate(_read_text(Path(path), encoding).splitlines(), 1):
        line = line.partition("#")[0]
        label = _LABEL.match(line)
        cells = _CELL.findall(line, label.end() if label else 0)
        if not any(_LIKE_AN_ACTION.fullmatch(cell) for cell in cells):
            continue
        try:
            rows.append(tuple(parse_slot(c) for c in cells if not _NOT_COMPUTE.fullmatch(c)))
        except ScheduleError as error:
            raise ScheduleError(f"{path}, line {number}: {error}; notes go after a #") from None
        if label:
            labels.append(int(label[1]))
    if not rows:
        raise ScheduleError(f"{path} holds no actions: give each rank a line, such as 0F0,0B0")
    if labels and labels not in (list(range(len(rows))), list(range(1, len(rows) + 1))):
        raise ScheduleError(f"{path} numbers its rows {labels}: put every rank's row in order")
    return Schedule(tuple(rows), Path(path).name)


def write_csv(schedule: Schedule, path: str | Path) -> None:
    """Write the file that `torch.distributed.pipelining` reads as `compute_only`."""
    try:
        with open(path, "w", newline="", encoding="ascii") as file:
            csv.writer(file).writerows(schedule.order)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def _read_text(path: Path, encoding: str | None) -> str:
    limit = 32 * MAX_ACTIONS
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > limit:
        raise InputError(f"{path} is too large: a schedule has at most {MAX_ACTIONS:,} actions")
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError(f"{path} is a workbook: save its sheet as CSV")
    return decode(data, path, encoding, partial(print, file=sys.stderr)).text
