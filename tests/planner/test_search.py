import math
from dataclasses import replace

import pytest

from shardlab.errors import InputError
from shardlab.planner import MODELS, Cluster, Job, candidates, plan, rank_layouts, search
from shardlab.planner.formula import quick_estimate
from shardlab.planner.job import Software

JOB = Job(MODELS["llama3-8b"], Cluster.of("h100", 16), batch=16, seq=4096)


@pytest.fixture
def work(monkeypatch):
    """The layouts that the search judges by formula, and those that it simulates."""
    judged, simulated = [], []

    def noting(function, layouts):
        def noted(job, layout, *more):
            layouts.append(layout)
            return function(job, layout, *more)

        return noted

    monkeypatch.setattr(search, "quick_estimate", noting(search.quick_estimate, judged))
    monkeypatch.setattr(search, "estimate", noting(search.estimate, simulated))
    return judged, simulated


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "gpus", "batch", "seq", "fixed"),
    [
        ("llama3-405b", 720720, 720720, 8192, {}),
        ("deepseek-v3", 887040, 2**4 * 887040, 1440, {}),
        ("deepseek-v3", 2**20, 2**24, 128, {"top": 10**9}),
        ("llama3-405b", 1008, 2**24, 128, {"pp": 126, "microbatches": 2**20, "top": 10**9}),
    ],
)
def test_a_huge_search_does_a_bounded_amount_of_work(model, gpus, batch, seq, fixed, work):
    job = Job(MODELS[model], Cluster.of("h100", gpus), batch, seq)
    plans, cut = rank_layouts(job, **fixed)
    judged, simulated = work
    assert plans[0].fits and cut.startswith("The search was cut")
    assert len(judged) < 1.05 * (search.SCREENED_LAYOUTS + search.EVALUATED_LAYOUTS)
    forwards = sum(
        each.pp * (each.chunks or 1) * min(each.microbatches, 2 * each.pp) for each in simulated
    )
    assert 2 * forwards <= search.SIMULATED_ACTIONS


@pytest.mark.slow
def test_llama_3_405b_on_its_own_cluster_is_searched_in_full():
    job = Job(MODELS["llama3-405b"], Cluster.of("h100", 16384), 2048, 8192)
    assert rank_layouts(job).cut is None


@pytest.mark.parametrize(
    ("limit", "says"),
    [
        ("SCREENED_LAYOUTS", "not tried in full"),
        ("EVALUATED_LAYOUTS", "not tried in full"),
        ("SIMULATED_ACTIONS", "only the best 1 were simulated"),
    ],
)
def test_a_cut_search_still_answers_and_says_so(limit, says, monkeypatch):
    monkeypatch.setattr(search, limit, 1)
    with pytest.warns(UserWarning, match=says):
        assert plan(JOB)[0].fits


@pytest.mark.parametrize("model", ["llama3-8b", "tiny-moe"])
def test_no_layout_is_under_the_floor_by_which_its_mesh_is_skipped(model):
    job = Job(MODELS[model], Cluster.of("h200", 8), batch=8, seq=512)
    evaluator = search._Evaluator(job, {}, None)
    for mesh in candidates.meshes(job, {}):
        layouts = candidates.all_layouts(job, mesh, {})
        best = min(quick_estimate(job, layout, math.inf, math.inf)[0] for layout in layouts)
        assert evaluator.lower_bound(mesh) <= best, mesh


def test_hsdp_is_chosen_where_zero_3_would_cross_a_slow_network():
    slow = replace(JOB, cluster=Cluster.of("h100", 16, network=2), batch=128)
    (hybrid,) = plan(slow, top=1, dp=16, zero=3, microbatches=8)
    (whole,) = plan(slow, top=1, dp=16, zero=3, microbatches=8, shard_size=None)
    assert hybrid.layout.shard_size == 8 and hybrid.seconds < whole.seconds / 2


@pytest.mark.parametrize("fixed", [{"shard_size": 4}, {"keep_gathered": True}], ids=str)
def test_a_fixed_field_is_in_every_plan(fixed):
    assert all(fixed.items() <= vars(each.layout).items() for each in plan(JOB, **fixed))


def test_selective_recomputation_saves_memory_in_place_of_the_full_kind():
    layout = {"dp": 2, "tp": 8, "zero": 1, "microbatches": 1}
    (plain,) = plan(JOB, recompute=False, **layout)
    (selective,) = plan(replace(JOB, software=Software(selective=True)), **layout)
    assert selective.layout == plain.layout
    assert selective.peak_bytes < plain.peak_bytes and selective.seconds > plain.seconds


@pytest.mark.parametrize(
    ("fixed", "says"),
    [
        ({"pp": 10**9}, "34 stages at most"),
        ({"pp": 2, "chunks": 10**9}, "34 stages at most"),
        ({"microbatches": 10**9}, "use fewer, or a larger --batch"),
        ({"shard_size": 0}, "--shard-size must be 1 or more"),
        ({"shard_size": 3}, "--shard-size must divide the 16 GPUs"),
        ({"shard_size": 4, "zero": 0}, "add --zero"),
        ({"keep_gathered": True, "zero": 1}, "only ZeRO-2 and 3"),
        ({"framework": "jax"}, "torchtitan or megatron"),
    ],
)
def test_what_no_mesh_could_take_is_refused_before_any_search(fixed, says, work):
    with pytest.raises(InputError, match=says):
        rank_layouts(JOB, **fixed)
    assert work == ([], [])
