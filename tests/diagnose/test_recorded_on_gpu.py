"""`shardlab diagnose` and lesson 19, on the files that real NCCL jobs left on an H100.

tests/fixtures/record_on_gpu.py has the jobs. Rank 2 is at fault in each.
"""

import json
import pickle
import random

import pytest

from shardgrade.exercises.synthetic_traces import Collective, ProfiledJob, dumps_of
from shardlab.cli import main
from tests.answers import as_in_a_kernel, solved
from tests.support import fixture_folder

CAUSES = {
    **dict.fromkeys(["stalled", "all_to_all", "batches", "messages"], "stalled"),
    **dict.fromkeys(["frozen", "killed"], "dead"),
    "different": "different",
}


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    return fixture_folder("recorded_on_gpu", tmp_path_factory.mktemp("recorded"))


@pytest.fixture
def diagnose(recorded, capsys):
    def run(job):
        assert main(["diagnose", str(recorded / job), "--json"]) == 0
        printed = capsys.readouterr()
        assert printed.err == ""
        return json.loads(printed.out)

    return run


def solution(name):
    return as_in_a_kernel(solved("19_failures"), name)


def dumps_in(folder):
    return {int(path.name[-1]): pickle.loads(path.read_bytes()) for path in folder.iterdir()}


def profiles_in(folder):
    return [json.loads(path.read_bytes()) for path in sorted(folder.iterdir())]


@pytest.mark.parametrize("job", CAUSES)
def test_diagnose_names_the_culprit_and_its_cause(job, diagnose):
    report = diagnose(job)
    assert (report["causes"], report["suspects"]) == ({"2": CAUSES[job]}, [])
    assert report["waiting"] == [0, 1, 3] and "record_on_gpu.py, line" in report["text"]


# The exercise says that all sends and receives are batched.
@pytest.mark.parametrize("job", sorted(CAUSES.keys() - {"messages"}))
def test_so_does_the_lessons_solution(job, recorded):
    dumps = dumps_in(recorded / job)
    groups = (group for dump in dumps.values() for group in dump["pg_config"].values())
    members = {group["name"]: json.loads(group["ranks"]) for group in groups}
    assert solution("find_culprit")(dumps, members) == (2, CAUSES[job])


@pytest.mark.parametrize(("job", "stragglers"), [("healthy", []), ("slow_loader", [2])])
def test_diagnose_and_the_lessons_solutions_agree_on_profiles(job, stragglers, recorded, diagnose):
    report, profiles = diagnose(f"profiles/{job}"), profiles_in(recorded / "profiles" / job)
    assert report["culprits"] == stragglers and report["profiles"]["suspects"] == []
    # On a shared GPU, the ranks take turns, so even a healthy rank can be last in every step. The
    # lesson's simple rule names that rank. `diagnose` sees that all the ranks differ as much.
    if stragglers:
        assert [solution("find_straggler")(profiles)] == stragglers
    exposed = [1e6 * rank["exposed_seconds"] for rank in report["profiles"]["ranks"]]
    assert list(map(solution("exposed_time"), profiles)) == pytest.approx(exposed, rel=0.01)


@pytest.mark.parametrize(("job", "kind"), [("stalled", "all_reduce"), ("batches", "coalesced")])
def test_the_checks_synthetic_dumps_have_the_real_fields(job, kind, recorded):
    programs = dict.fromkeys([0, 1], [Collective("1", 1, kind, 1024)])
    ours = dumps_of(programs, {"1": [0, 1]}, "nccl", random.Random(0))[0]["entries"]
    real = dumps_in(recorded / job)[0]["entries"][: len(ours)]
    same = "process_group", "profiling_name", "collective_seq_id", "p2p_seq_id", "state", "retired"
    for entry, expected in zip(ours, real, strict=True):
        assert entry.keys() == expected.keys()
        for field in *same, "input_sizes", "input_dtypes", "is_p2p":
            assert entry[field] == expected[field], field


def test_the_checks_synthetic_profiles_have_the_real_kinds_of_events(recorded):
    def kinds(profile):
        """For a kernel, only whether it is NCCL's, because its name depends on the GPU."""
        return {
            (event["ph"], "kernel", event["name"].startswith("ncclDevKernel_AllReduce_Sum"))
            if event.get("cat") == "kernel"
            else (event["ph"], event.get("cat"), event["name"].partition("#")[0])
            for event in profile["traceEvents"]
        }

    ours = ProfiledJob(2, 2, True, 1000, 0.1).profiles(2, random.Random(0))[0]
    assert kinds(ours) <= kinds(profiles_in(recorded / "profiles" / "healthy")[0])
