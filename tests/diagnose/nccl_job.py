"""A simulated job on NCCL, which leaves dumps in torch's format."""

import pickle
from collections import Counter
from dataclasses import dataclass, field

COLLECTIVES = ("all_reduce", "_all_gather_base", "all_to_all")


@dataclass
class Op:
    """A collective, or a batch of messages. Its stream runs it after all earlier ones."""

    members: tuple
    name: str = ""
    size: int = 8
    messages: list = field(default_factory=list)  # of ("send" or "recv", peer)


def mesh_programs(pp, dp, tp, steps=3):
    """Each rank's calls: a pipeline of tensor-parallel stages, then a data-parallel all-reduce."""
    programs = {}
    for rank in range(pp * dp * tp):
        stage, stride = rank // (dp * tp), dp * tp
        tensor = tuple(range(rank - rank % tp, rank - rank % tp + tp))
        data = tuple(range(stage * stride + rank % tp, (stage + 1) * stride, tp))
        pipeline = tuple(range(rank % stride, pp * stride, stride))
        # An all-to-all's sizes differ between ranks.
        block = [Op(tensor, name, 8 + rank * (name == "all_to_all")) for name in COLLECTIVES]
        before, after = rank - stride, rank + stride
        step = [Op(pipeline, messages=[("recv", before)])] * (stage > 0) + block
        step += [Op(pipeline, messages=[("send", after), ("recv", after)])] * (stage < pp - 1)
        step += block + [Op(pipeline, messages=[("send", before)])] * (stage > 0)
        programs[rank] = [
            op for op in [*step, Op(data, "all_reduce")] if len(op.members) > 1
        ] * steps
    return programs


def _tokens(rank, program):
    """For each of a rank's calls, the names of its parts and of the parts that they need."""
    counts, calls = Counter(), []
    for op in program:
        own, needed = [], []
        for kind, peer in op.messages:
            counts[kind, peer] += 1
            own.append((rank, kind, peer, counts[kind, peer]))
            needed.append((peer, "recv" if kind == "send" else "send", rank, counts[kind, peer]))
        if not op.messages:
            counts[op.members] += 1
            what = op.members, counts[op.members], op.name, op.size * (op.name != "all_to_all")
            own, needed = [(rank, *what)], [(member, *what) for member in op.members]
        calls.append((own, needed))
    return calls


def finished_calls(programs):
    """Run until every rank is stuck, and return how many calls each has finished."""
    tokens = {rank: _tokens(rank, program) for rank, program in programs.items()}
    done, started, moved = dict.fromkeys(programs, 0), set(), True
    while moved:
        size, moved = len(started), False
        for rank, calls in tokens.items():
            while done[rank] < len(calls):
                own, needed = calls[done[rank]]
                started.update(own)
                if not started.issuperset(needed):
                    break
                done[rank] += 1
                moved = True
        moved |= len(started) > size
    return done


def dump(rank, program, done, issued, groups, only_active=False, buffer=2000):
    """The dump of a rank whose host has issued `issued` calls, of which `done` have finished."""
    own = [members for members in groups if rank in members]
    entries, status, counts = [], {}, Counter()
    for index, op in enumerate(program[:issued]):
        group, is_p2p, is_done = op.members, bool(op.messages), index < done
        counts[group, is_p2p] += 1
        me, arrows = group.index(rank), {"send": "->", "recv": "<-"}
        names = [f"{kind} {me}{arrows[kind]}{group.index(peer)}" for kind, peer in op.messages]
        for name in [*names, "coalesced" if is_p2p else op.name]:
            has_events = name not in names  # a batch's own calls stay "scheduled"
            entries.append(
                {
                    "record_id": len(entries),
                    "pg_id": own.index(group),
                    "process_group": (str(groups.index(group)), "undefined"),
                    "collective_seq_id": counts[group, False],
                    "p2p_seq_id": counts[group, True],
                    "op_id": len(entries),
                    "profiling_name": f"nccl:{name}",
                    "time_created_ns": 1000 * index,
                    "input_sizes": [[op.size]],
                    "input_dtypes": ["Float"],
                    "output_sizes": [[op.size]],
                    "output_dtypes": ["Float"],
                    "state": "completed" if is_done and has_events else "scheduled",
                    "retired": has_events and index <= done,  # also the call that timed out
                    "timeout_ms": 600_000,
                    "is_p2p": name in names,  # torch 2.11 does not set it for the end of a batch
                    "frames": [{"name": "step", "filename": "/job/train.py", "line": 40 + is_p2p}],
                }
            )
        last = status.setdefault(str(own.index(group)), {"last_completed_collective": -1})
        last["last_enqueued_collective"] = counts[group, is_p2p]
        if is_done:
            last["last_completed_collective"] = counts[group, is_p2p]
    used = [members for members in own if str(own.index(members)) in status]
    return {
        "version": "2.10",
        "pg_config": {
            str(groups.index(members)): {"desc": "undefined", "ranks": str(list(members))}
            for members in used
        },
        "pg_status": status,
        "entries": [
            e for e in entries[-buffer:] if not (only_active and e["state"] == "completed")
        ],
    }


def dumps_of(programs, ahead=4, **options):
    """Each rank's dump. A host issues `ahead` calls more than its GPU has finished."""
    groups = [tuple(programs), *(op.members for program in programs.values() for op in program)]
    groups, done = list(dict.fromkeys(groups)), finished_calls(programs)
    return {
        rank: dump(rank, program, done[rank], done[rank] + ahead, groups, **options)
        for rank, program in programs.items()
    }


def write(dumps, folder):
    for rank, data in dumps.items():
        (folder / f"trace_{rank}").write_bytes(pickle.dumps(data, protocol=2))
    return folder
