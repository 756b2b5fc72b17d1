"""The referee's messages: what happened, at which lines, and how to fix it."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import combinations, groupby

from shardlab.trace.matching import Matching, difference
from shardlab.trace.origins import ORIGINS
from shardlab.trace.record import Call, Line

GLOBAL_RANKS = (
    "src and dst are global ranks, even with group=. To use a rank's index within a group, "
    "use group_src or group_dst, or convert it with dist.get_global_rank."
)
EVERY_GROUP = (
    "Every rank must create every group, in the same order, even a group that it is not in."
)
OWN_GROUP = (
    "Threads reach a group in a different order on each rank. Give each thread that communicates "
    "a group of its own, from dist.new_group()."
)
_MAX_RUNS = 32  # of consecutive ranks, in one list
_KEEP_HANDLES = "Keep every handle that an asynchronous call returns, and wait() on each."

# fault -> what the rank did, and the fix
FAULTS = {
    "read": (
        "read the buffer of its {call} before wait()",
        "The data may not have arrived. Call wait() on the handle first.",
    ),
    "changed": (
        "changed the buffer of its {call} before wait()",
        "The call may still be using it. Call wait() first, or give the call a buffer of its own.",
    ),
    "dropped": ("dropped the handle of its {call} without calling wait()", _KEEP_HANDLES),
    "unfinished": ("returned without calling wait() on its {call}", _KEEP_HANDLES),
    "waited twice": (
        "called wait() twice on its {call}",
        "On gloo the second wait never returns. Wait on each handle only once.",
    ),
    "strided": (
        "gave its {call} a tensor that is not contiguous",
        "Backends move a block of memory and ignore strides. Send tensor.contiguous(), and "
        "receive into a contiguous buffer.",
    ),
    "permuted": (
        "gave its {call} a tensor that is not contiguous",
        "NCCL refuses it, and on gloo it works only if all ranks have the same strides. Use "
        "tensor.contiguous().",
    ),
    "detached": (
        "called backward through the result of its {call}, which autograd does not record",
        "No gradient flows back through that call. Use the function of the same name in "
        "torch.distributed.nn.functional. For no gradient, pass tensor.detach().",
    ),
    "self": (
        "is its own peer in a {call}",
        "A rank cannot send to itself: copy the tensor, or skip the call.",
    ),
}


def name_ranks(ranks: Iterable[int]) -> str:
    """Format ranks as "rank 3" or "ranks 0-2, 5"."""
    ordered = sorted(set(ranks))
    runs = [[r for _, r in run] for _, run in groupby(enumerate(ordered), lambda p: p[1] - p[0])]
    shown, rest = runs[:_MAX_RUNS], sum(map(len, runs[_MAX_RUNS:]))
    text = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in shown)
    text += f" and {rest:,} more" if rest else ""
    return f"ranks {text}" if len(ordered) > 1 else f"rank {text}"


def table(rows: Iterable[tuple[int, Line]]) -> str:
    """Format (rank, line) pairs with one row per source line, and its callers below it."""
    ranks: dict[tuple[Line, tuple[Line, ...]], list[int]] = defaultdict(list)
    for rank, line in rows:
        ranks[line, line.callers].append(rank)
    places = [(name_ranks(at), callers, line) for (line, callers), at in ranks.items()]
    cells: list[tuple[str, ...]] = []
    for (names, callers), similar in groupby(places, key=lambda place: place[:2]):
        cells += [(names, *line) for _, _, line in similar]
        cells += [("  called at", *caller) for caller in callers]
    who, where = (max((len(row[i]) for row in cells), default=0) for i in (0, 1))
    return "\n".join(f"  {a:{who}}   {b:{where}}   {code}".rstrip() for a, b, code in cells)


def describe(call: Call, world_size: int) -> str:
    """Describe a call in words, such as "send to rank 1 in group [0, 1]"."""
    peer = "any rank" if call.peer is None else f"rank {call.peer}"
    text = {
        "send": f"send to {peer}",
        "recv": f"receive from {peer}",
        "broadcast": f"broadcast from {peer}",
        "scatter": f"scatter from {peer}",
        "reduce": f"reduce to {peer}",
        "gather": f"gather to {peer}",
        "new_group": f"new_group({list(call.members)})",
    }.get(call.kind, call.kind)
    if call.peer is None and not call.is_message and not call.makes_a_group:
        text = call.kind  # a dump does not record a collective's root
    if call.tag:
        text += f" with tag {call.tag}"
    if len(call.members) < world_size and call.kind != "new_group":
        is_small = len(call.members) <= _MAX_RUNS
        text += f" in group {list(call.members) if is_small else f'of {name_ranks(call.members)}'}"
    if call.thread:
        text += f" in thread {call.thread}"
    return text


def explain_origins(calls: Iterable[Call], with_fixes: bool = True) -> str:
    """For calls that a library made, say which part of it made each, and the usual fix."""
    ranks: dict[tuple[str, str], list[int]] = defaultdict(list)
    fixes: list[str] = []
    for call in calls:
        if origin := ORIGINS.get(call.origin):
            fsdp_module = call.fsdp_module and f" of {call.fsdp_module}"
            ranks[call.kind, f"is {origin.description}{fsdp_module}"].append(call.rank)
            fixes.append(origin.fix)
        if call.library:
            ranks[call.kind, f"comes from {call.library}"].append(call.rank)
        if call.handling:
            ranks[call.kind, f"was made while handling {call.handling}"].append(call.rank)
        if call.thread and call.origin != "async_save":
            fixes.append(OWN_GROUP)
    origins = [f"On {name_ranks(at)}, the {kind} {what}." for (kind, what), at in ranks.items()]
    return "".join(f"\n{line}" for line in origins + [*dict.fromkeys(fixes)] * with_fixes)


def fault(name: str, call: Call, line: Line, world_size: int) -> str:
    did, fix = FAULTS[name]
    rows = [(call.rank, call.line)]
    if line.place and line != call.line and name != "dropped":
        rows.append((call.rank, line))
    if name == "self" and len(call.members) < world_size:
        fix += " " + GLOBAL_RANKS
    return f"Rank {call.rank} {did.format(call=describe(call, world_size))}.\n{table(rows)}\n{fix}"


def disagreement(a: Call, b: Call, world_size: int, others: Iterable[Call] = ()) -> str:
    """Explain why two matched calls do not fit together."""
    calls = sorted({a, b, *others}, key=lambda call: call.rank)
    # The same pair, whichever rank arrived first.
    a, b = next(pair for pair in combinations(calls, 2) if difference(*pair))
    first, second = (f"rank {c.rank}'s {describe(c, world_size)}" for c in (a, b))
    same_order = "Every rank of a group must make the same collectives in the same order"
    in_order = "Sends and receives between two ranks are matched in order"
    with_fixes = True
    match difference(a, b):
        case "kind":
            what = f"The ranks call different collectives: {first} and {second}."
            fix = f"{same_order}. Did one rank skip a call, perhaps under an `if`?"
        case "members":
            what = f"The ranks create different groups: {first} and {second}."
            fix = EVERY_GROUP
        case _ if a.origin != b.origin:  # unrelated calls: how their tensors differ is an accident
            what = f"The ranks are in different parts of the program: {first} is matched with "
            what += f"{second}, which has another purpose."
            fix = "Did one rank skip a call, or make an extra one, perhaps under an `if`?"
        case "peer":
            what = f"The roots differ: {first} is matched with {second}."
            fix = "Every rank must name the same root."
            fix += " " + GLOBAL_RANKS if len(a.members) < world_size else ""
        case "dtype":
            what = f"The dtypes differ: {first} has {a.dtype}, but {second} has {b.dtype}."
            fix = "Communication does not convert data. Give both tensors the same dtype."
        case "op":
            what = f"The reductions differ: {first} is a {a.op}, but {second} is a {b.op}."
            fix = "Every rank must pass the same op."
        case "splits":
            what = f"The split sizes differ: {first} has {_splits(a)}, but {second} {_splits(b)}."
            fix = "A rank must expect from each peer what that peer sends. Exchange counts first."
        case _:
            what = f"The sizes differ: {first} has {a.numel} elements, but {second} has {b.numel}."
            if a.kind in ("all_gather", "gather", "scatter"):
                what = what.removesuffix(".") + ", counting the shards of all ranks."
            fix = (
                f"A receive buffer must have the size of its message. {in_order}."
                if a.is_message
                else f"{same_order}, on tensors of the same size. Pad, or look for a skipped call."
            )
            if a.line == b.line and a.origin in ORIGINS and ORIGINS[a.origin].size_fix:
                fix, with_fixes = ORIGINS[a.origin].size_fix, False
    rows = table((call.rank, call.line) for call in calls)
    return f"{what}\n{rows}\n{fix}{explain_origins(calls, with_fixes)}"


def _splits(call: Call) -> str:
    outgoing, incoming = call.splits or ([], [])
    return f"{outgoing} elements going out and {incoming} coming in"


def abandoned(
    call: Call,
    gone: list[int],
    groups: set[tuple[int, ...]],
    world_size: int,
    ended: str = "returned",
    similar: Iterable[Call] = (),
) -> str:
    """Explain a call that can never be matched, because the ranks in `gone` have ended."""
    who, mine = name_ranks(gone), f"Rank {call.rank}'s {describe(call, world_size)}"
    has = "has" if len(gone) == 1 else "have"
    if call.kind == "send":
        what = f"{mine} is never received: {who} {has} already {ended}."
        fix = "Every send needs one receive. Count them on both ranks, and check the peer."
    elif call.kind == "recv":
        what = f"{mine} gets no message: {who} {has} already {ended}."
        fix = "Every receive needs one send. Count them on both ranks, and check the peer."
    else:
        what = f"{mine} cannot finish: {who} skipped it and {has} already {ended}."
        fix = "Every rank of the group must make this call, even a rank with no data."
    calls = [call, *similar]
    rows = table((call.rank, call.line) for call in calls)
    return f"{what}\n{rows}\n{fix}{_group_rank_hint([call], groups)}{explain_origins(calls)}"


def follow_waits(
    start: int, stuck: dict[int, list[Call]], waits_for: Callable[[Call], list[int]]
) -> list[Call]:
    """Go from each stuck rank's oldest call to a stuck rank that it waits for.

    Returns the calls of the cycle that this reaches, or only the last call if it reaches none.
    """
    path: dict[int, Call] = {}
    rank = start
    while rank not in path:
        path[rank] = call = stuck[rank][0]
        rank = next((peer for peer in waits_for(call) if peer in stuck), rank)
    return list(path.values())[list(path).index(rank) :]


def wait_cycle(matching: Matching, stuck: dict[int, list[Call]]) -> list[Call]:
    """Return calls that wait for each other in a cycle, or else one call per stuck rank."""
    cycle = follow_waits(min(stuck), stuck, matching.missing_ranks)
    return cycle if len(cycle) > 1 else [calls[0] for calls in stuck.values()]


def deadlock(matching: Matching, groups: set[tuple[int, ...]]) -> str:
    stuck, rows = matching.stuck(), []
    for rank, calls in stuck.items():
        wait = matching.wait_of(rank)
        assert wait
        rows += [(rank, line) for line in (calls[0].line, wait.line)]
    return describe_cycle(wait_cycle(matching, stuck), rows, len(matching.steps), groups)


def describe_cycle(
    cycle: list[Call], rows: list[tuple[int, Line]], world_size: int, groups: set[tuple[int, ...]]
) -> str:
    """Explain calls that each wait for the next one's rank. `rows` are the lines to show."""
    chain = " → ".join(str(call.rank) for call in [*cycle, cycle[0]])
    kinds = {call.kind for call in cycle}
    together = "Start both with one batch_isend_irecv, or let only the even ranks send first."
    if kinds == {"send"}:
        what, fix = " to receive", f"No rank has reached a receive: all are in a send. {together}"
    elif kinds == {"recv"}:
        what, fix = " to send", f"No rank has reached a send: all are in a receive. {together}"
    elif kinds == {"send", "recv"}:
        what, fix = "", "A send and its receive must agree on the peers, the group and the tag."
    elif kinds & {"send", "recv"}:
        what, fix = "", "One rank is in a collective that another skipped, or reaches only after "
        fix += "a message. Make the calls in the same order on every rank."
    else:
        what, fix = "", "All ranks must call the collectives of their groups in the same order."
    text = f"Deadlock: ranks {chain} each wait for the next{what}.\n{table(rows)}\n"
    text += "" if what else positions(cycle, world_size) + "\n"
    return text + fix + _group_rank_hint(cycle, groups) + explain_origins(cycle)


def describe_unmatched(
    calls: dict[Call, list[int]], world_size: int, with_lines: bool = False
) -> str:
    """List the unmatched calls, each with the ranks that have not made it yet."""
    waiting: dict[tuple[str, str], list[int]] = defaultdict(list)
    for call, missing in calls.items():
        waiting[describe(call, world_size), name_ranks(missing)].append(call.rank)
    text = "".join(
        f"\nOn {name_ranks(ranks)}, the {what} waits for {missing}."
        for (what, missing), ranks in waiting.items()
    )
    rows = "\n" + table((call.rank, call.line) for call in calls) if with_lines else ""
    return text + rows + explain_origins(calls, with_fixes=False)


def positions(calls: list[Call], world_size: int) -> str:
    shown = "; ".join(f"rank {c.rank} is in its {describe(c, world_size)}" for c in calls[:4])
    return f"R{shown[1:]}{'; and so on' if len(calls) > 4 else ''}."


def _group_rank_hint(calls: list[Call], groups: set[tuple[int, ...]]) -> str:
    """Return a hint if a call's peer looks like a group rank used as a global rank."""
    for call in calls:
        for group in sorted(g for g in groups if call.rank in g):
            fits = call.peer is not None and 0 <= call.peer < len(group)
            suspect = group == call.members or call.peer not in group
            if fits and suspect and (meant := group[call.peer or 0]) not in (call.peer, call.rank):
                return (
                    f"\nDid rank {call.rank} mean rank {meant}, which is number {call.peer} "
                    f"of its group {list(group)}? {GLOBAL_RANKS}"
                )
    return ""
