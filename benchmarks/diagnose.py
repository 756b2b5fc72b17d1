"""`shardlab diagnose` on large folders of dumps, beside torch's `torchfrtrace`.

`python -m benchmarks.diagnose FOLDER…` also gives both tools those folders of real dumps. The
largest generated folder takes about 9 GB of disk.
"""

import json
import pickle
import re
import sys
import tempfile
from pathlib import Path

from benchmarks._process import measure
from shardlab.trace.diagnosis import name_ranks

ENTRIES, TP, STALLED = 2000, 8, 13
SIZES, MAX_FOR_TORCH = (64, 256, 1024, 4096, 16384), 256
_FRAMES = [{"name": f"f{i}", "filename": f"/job/layer{i}.py", "line": i} for i in range(20)]


def _dump(issued, finished, width):
    """A rank's dump, with placeholders for its groups. Every fourth call is data parallel."""
    tensor, data, entries, counts = ("TPNAME", "tp"), ("DPNAME", "dp"), [], {}
    for record in range(issued):
        group = data if record % 4 == 3 else tensor
        counts[group] = counts.get(group, 0) + 1
        entries.append(
            {
                "frames": list(_FRAMES),
                "record_id": record,
                "pg_id": 1 + (group is data),
                "process_group": group,
                "thread_name": "python",
                "thread_id": "1",
                "collective_seq_id": counts[group],
                "p2p_seq_id": 0,
                "op_id": counts[group],
                "profiling_name": "nccl:all_reduce",
                "time_created_ns": 1_700_000_000 * 10**9 + record,
                "input_sizes": [[4096, 8192]],
                "input_dtypes": ["BFloat16"],
                "output_sizes": [[4096, 8192]],
                "output_dtypes": ["BFloat16"],
                "state": "completed" if record < finished else "scheduled",
                "time_discovered_started_ns": None,
                "time_discovered_completed_ns": None,
                "retired": record < finished,
                "timeout_ms": 600_000,
                "is_p2p": False,
            }
        )
    config = {
        name: {"name": name, "desc": desc, "ranks": desc[0].upper() * width[desc]}
        for name, desc in (tensor, data)
    }
    data = {"version": "2.10", "pg_config": config, "pg_status": {}, "entries": entries[-ENTRIES:]}
    return pickle.dumps(data, protocol=2)


def write_dumps(folder, ranks):
    """One rank stalls before a tensor-parallel call, and the others' hosts run 50 calls ahead."""
    width, stop = {"tp": 8 * TP, "dp": ranks}, 2 * ENTRIES
    stalled, beside = _dump(stop, stop, width), _dump(stop + 50, stop, width)
    elsewhere = _dump(stop + 50, stop + 3, width)
    for rank in range(ranks):
        node, index = divmod(rank, TP)
        data = stalled if rank == STALLED else beside if node == STALLED // TP else elsewhere
        tensor, replicas = range(node * TP, (node + 1) * TP), range(index, ranks, TP)
        for letter, members, size in ("T", tensor, width["tp"]), ("D", replicas, width["dp"]):
            data = data.replace(letter.encode() * size, str(list(members)).ljust(size).encode())
        data = data.replace(b"TPNAME", b"%06d" % (TP + node)).replace(b"DPNAME", b"%06d" % index)
        (folder / f"trace_{rank}").write_bytes(data)


def ours(folder):
    command = [sys.executable, "-m", "shardlab", "diagnose", str(folder), "--json"]
    text, _, seconds, peak = measure(command)
    culprits = json.loads(text.splitlines()[-1])["culprits"]
    return f"{seconds:.0f} s, {peak / 1e9:.2f} GB | {name_ranks(culprits) if culprits else 'none'}"


def torchs(folder):
    prefix = re.sub(r"\d+$", "", next(folder.glob("*_0")).name)
    tool = "torch.distributed.flight_recorder.fr_trace"
    text, _, seconds, peak = measure([sys.executable, "-m", tool, str(folder), "--prefix", prefix])
    lists = re.findall(r"missing ranks: \{([\d, ]+)\}|Culprit rank (\d+)", text)
    named = {int(rank) for rank in re.findall(r"\d+", str(lists))}
    said = name_ranks(named) if named else "fails" if "Traceback" in text else "none"
    return f"{seconds:.0f} s, {peak / 1e9:.2f} GB | {said}"


def main():
    print("| Dumps | Ours | Names | `torchfrtrace` | Names |\n|---|---:|---|---:|---|")
    for folder in map(Path, sys.argv[1:]):
        print(f"| {folder.name} | {ours(folder)} | {torchs(folder)} |", flush=True)
    for ranks in SIZES:
        with tempfile.TemporaryDirectory() as name:
            write_dumps(folder := Path(name), ranks)
            theirs = torchs(folder) if ranks <= MAX_FOR_TORCH else "not run |"
            print(f"| {ranks:,} ranks | {ours(folder)} | {theirs} |", flush=True)


if __name__ == "__main__":
    main()
