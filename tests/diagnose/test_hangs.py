"""Who is blamed, on real NCCL dumps and on simulated ones."""

import random
from dataclasses import replace

import pytest

from shardlab.diagnose import dumps, files, hang
from tests.diagnose.nccl_job import Op, dumps_of, mesh_programs
from tests.support import shared

REAL = {"gpu_error_1st": {12, 14}, "lock_gil_1st": {9, 14}}


def explain(by_rank):
    evidence = files.Evidence()
    for rank, data in by_rank.items():
        evidence.add(dumps.summarize(data, rank))
    return hang.explain(evidence.dumps, evidence.members)


def stalled(programs, stops):
    return {rank: program[: stops.get(rank)] for rank, program in programs.items()}


@pytest.mark.parametrize("name", REAL)
def test_the_faulty_ranks_of_a_real_job_are_named_and_all_others_wait(name):
    evidence = files.read([shared("traces") / name])
    found = hang.explain(evidence.dumps, evidence.members)
    assert (found.culprits.keys(), found.suspects) == (REAL[name], set())
    assert set(found.waiting) == set(range(16)) - REAL[name]


@pytest.mark.parametrize("name", REAL)
def test_whichever_real_dumps_are_lost_no_innocent_rank_is_blamed(name):
    evidence, rng = files.read([shared("traces") / name]), random.Random(0)
    lost_sets = [{rank} for rank in range(16)] + [set(rng.sample(range(16), 5)) for _ in range(100)]
    for lost in lost_sets:
        kept = {rank: dump for rank, dump in evidence.dumps.items() if rank not in lost}
        found = hang.explain(kept, evidence.members)
        assert found.culprits.keys() <= REAL[name], lost
        if len(lost) == 1:
            assert REAL[name] <= found.culprits.keys() | found.suspects, lost


@pytest.mark.parametrize("options", [{}, {"only_active": True}, {"buffer": 12}], ids=str)
def test_stalled_ranks_are_found_wherever_they_stop(options):
    rng = random.Random(0)
    for _ in range(60):
        programs = mesh_programs(
            rng.choice([1, 2, 3]), rng.choice([2, 3]), rng.choice([1, 2, 4]), 6
        )
        stops = {
            rank: rng.randrange(len(programs[rank]) // 3, len(programs[rank]) // 2)
            for rank in rng.sample(list(programs), rng.choice([1, 2]))
        }
        found = explain(dumps_of(stalled(programs, stops), rng.choice([1, 4]), **options))
        # A rank that would have stalled later may be stuck before it gets there.
        assert found.culprits.keys() <= stops.keys(), stops
        are_suspects = found.suspects >= stops.keys()
        assert found.culprits or are_suspects or len(stops) == len(programs), stops
        assert found.culprits or len(stops) > 1, stops


@pytest.mark.parametrize(
    ("idle", "group"), [(range(1, 8), range(8)), ((1, 3, 5, 7), (1, 3, 5, 7))], ids=["world", "dp"]
)
def test_ranks_that_may_be_in_a_gloo_barrier_are_only_suspects(idle, group):
    programs = mesh_programs(1, 4, 2)
    found = explain(dumps_of(stalled(programs, dict.fromkeys(idle, 7))))
    assert (found.culprits, found.suspects) == ({}, set(group))
    assert "gloo barrier" in str(found)


def test_the_only_rank_without_a_dump_died_and_one_of_two_is_only_a_suspect():
    all_dumps = dumps_of(stalled(mesh_programs(2, 2, 2), {5: 12}))
    del all_dumps[5]
    assert explain(all_dumps).culprits == {5: "dead"}
    del all_dumps[2]
    found = explain(all_dumps)
    assert (found.culprits, found.suspects) == ({}, {2, 5})
    assert "cannot name the cause" in str(found)


@pytest.mark.parametrize(
    ("change", "says"),
    [({"name": "broadcast"}, "different collectives"), ({"size": 9}, "sizes differ")],
)
def test_a_different_call_is_the_minoritys_fault_and_a_tie_is_undecided(change, says):
    for tp, culprits, suspects in (4, {1: "different"}, set()), (2, {}, {0, 1}):
        programs = mesh_programs(1, 2, tp)
        programs[1][7] = replace(programs[1][7], **change)
        found = explain(dumps_of(programs))
        assert (found.culprits, found.suspects) == (culprits, suspects)
        assert says in str(found) and "train.py, line 40" in str(found)


def test_a_deadlock_is_described_as_the_referee_does_and_blames_nobody():
    pair = (0, 1)
    programs = {rank: [Op(pair, messages=[("send", 1 - rank)])] for rank in pair}
    found = explain(dumps_of(programs))
    assert (found.culprits, found.suspects) == ({}, {0, 1})
    assert "Deadlock: ranks 0 → 1 → 0 each wait for the next to receive" in str(found)


def test_a_stalled_rank_is_found_although_it_has_posted_a_receive():
    def program(rank):
        stage, pipeline = ((0, 1) if rank < 2 else (2, 3)), (rank % 2, rank % 2 + 2)
        receive = Op(pipeline, messages=[("recv", (rank + 2) % 4)])
        return [receive, Op(stage, "all_reduce")]

    programs = stalled({rank: program(rank) for rank in range(4)}, {3: 1})
    assert explain(dumps_of(programs)).culprits == {3: "stalled"}


def test_a_collective_that_every_rank_has_reached_makes_them_all_suspects():
    all_dumps = dumps_of(mesh_programs(1, 4, 1))
    for data in all_dumps.values():
        data["entries"][-1]["state"] = "started"
    found = explain(all_dumps)
    assert (found.culprits, found.suspects) == ({}, {0, 1, 2, 3})
    assert "a link that failed" in str(found)


@pytest.mark.parametrize("only_active", [False, True])
def test_a_job_that_finished_has_no_culprit_although_its_batches_stay_scheduled(only_active):
    found = explain(dumps_of(mesh_programs(3, 2, 2, steps=20), only_active=only_active))
    assert (found.culprits, found.suspects, found.waiting) == ({}, set(), [])


def test_groups_that_share_a_name_are_told_apart_by_their_ranks():
    programs = {0: [Op((0, 1), "all_reduce")], 1: [], 2: [Op((2, 3), "all_reduce")], 3: []}
    all_dumps = dumps_of(programs)
    for data in all_dumps.values():
        data["pg_config"] = dict(zip("7", data["pg_config"].values()))
        for entry in data["entries"]:
            entry["process_group"] = "7", "split"
    found = explain(all_dumps)
    assert found.culprits == {1: "stalled", 3: "stalled"}
    assert found.as_json()["waits_for"] == {"0": 1, "2": 3}


def test_the_text_stays_short_for_a_large_job():
    found = explain(dumps_of(stalled(mesh_programs(2, 64, 4, steps=2), {77: 10})))
    assert found.culprits == {77: "stalled"} and len(str(found)) < 3000


def test_dumps_that_contradict_each_other_still_get_an_answer():
    """As if they were from several jobs, or renamed. Each waiting rank must lead to some cause."""
    rng = random.Random(0)
    jobs = [
        dumps_of(stalled(mesh_programs(*shape), {1: stop}), only_active=only_active)
        for shape in ((2, 2, 2), (1, 2, 4), (3, 1, 2))
        for stop, only_active in ((5, False), (11, True), (None, False))
    ]
    for _ in range(300):
        mixed = {
            rank: rng.choice(list(rng.choice(jobs).values())) for rank in rng.sample(range(9), 6)
        }
        if rng.random() < 0.3:
            mixed = {rank: data | {"pg_config": {}} for rank, data in mixed.items()}
        found = explain(mixed)
        assert str(found) and (found.culprits or found.suspects or not found.waiting)


@pytest.mark.parametrize("options", [{}, {"only_active": True}, {"buffer": 5}], ids=str)
@pytest.mark.parametrize("stop", range(4, 12))
def test_the_end_of_a_batch_is_not_mistaken_for_a_collective_of_its_group(stop, options):
    def ring_attention(rank, group=(0, 1, 2, 3)):
        swap = Op(group, messages=[("send", (rank + 1) % 4), ("recv", (rank - 1) % 4)])
        return [Op(group, "all_reduce"), swap, swap, swap] * 5

    programs = stalled({rank: ring_attention(rank) for rank in range(4)}, {2: stop})
    found = explain(dumps_of(programs, **options))
    assert (found.culprits, found.suspects) == ({2: "stalled"}, set())
    assert "coalesced" not in str(found)
