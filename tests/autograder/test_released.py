"""Released exercises keep their points, and what the manual showed instructors keeps working."""

import pytest
import torch.distributed as dist

from shardgrade import check
from shardgrade.catalogue import find, load_local

POINTS = """\
00_ranks ring_shift=5 running_total=4 swap_edges=5
01_collectives tree_broadcast=5 ring_reduce_scatter=5 ring_all_gather=5 ring_all_reduce=5 uneven_all_to_all=5
02_data_parallel epoch_shard=3 broadcast_model=3 average_gradients=5 batch_gradients=4 Buckets=7
03_memory_and_precision step_memory=4 Recompute=6 plan_segments=4 round_float=5 mixed_step=7
04_model_parallel relay_step=6 best_partition=4 partition_within=4 sum_tied_gradient=5
05_gpipe gpipe_row=2 finish_times=4 gpipe_step=7 gpt2_layers=4
06_1f1b one_f_one_b=5 fused_exchange=4 one_f_one_b_step=8 real_token_loss=3
07_pipedream version_seen=3 WeightStash=4 DoubleBuffer=5 largest_stable_rate=3
08_interleaving place_layers=1 microbatch_table=2 interleaved_row=5 best_chunks=3
09_zero_bubble SplitLinear=6 zb1p_row=5 dualpipe_phases=4 uneven_schedule=4
10_tensor_parallel f_and_g=5 row_parallel_linear=7 qkv_shard=3 parallel_attention=6 vocab_cross_entropy=8
11_sequence_parallel g_and_g_bar=6 gathered_linear=7 sp_block=7 finish_gradients=4 shard_dropout=4
12_context_parallel merge=4 ring_forward=9 ring_backward=8 balanced_positions=3 loss_share=4
13_expert_parallel route=4 exchange=5 expert_layer=9 place_experts=4 average_moe_gradients=4
14_zero zero_costs=4 ShardedAdam=10 shard_gradients=6 clip_shards=4 ShardedLinear=6
15_all_together mesh_groups=3 mesh_backward=6 global_norm=5 my_layout=4 load_box=4
"""

# The example of that release's docs/exercises.md.
FROM_THE_MANUAL = """
import torch.distributed as dist

from shardgrade.exercise import Exercise, expect, expect_close

largest = Exercise("largest", lesson="00_ranks")


def drive(answer, rows):  # runs on each rank, and returns plain data
    return answer(rows[dist.get_rank()].clone())


def run_on_three_ranks(trial):
    rows = trial.randn(3, trial.vary(8, 10, 20))  # 8 in the notebook, 10 or 20 when you grade
    return rows, trial.launch(drive, rows, ranks=3, case="3 ranks")


@largest.criterion("finds the largest value", points=2)
def finds(trial):
    rows, run = run_on_three_ranks(trial)
    for rank, result in enumerate(run.results):
        expect_close(result, rows.max(), f"rank {rank}'s result", hint="Do all ranks take part?")


@largest.criterion("sends one number, not the tensor", points=1, after=finds)
def is_cheap(trial):
    _, run = run_on_three_ranks(trial)
    expect(max(run.trace.bytes_sent) <= 8, "Reduce on each rank before you communicate.")


largest.safe_on_nccl(points=1, after=finds)
"""

BY_POSITION = """
import torch

from shardgrade.exercise import Exercise, RankGroup, expect

total = Exercise("group_total", "00_ranks", ["colorsys"], [], ["all_reduce"], 10)


@total.criterion("in a group", 3)
def in_a_group(trial):
    group = RankGroup(ranks=3, members=(1, 2))
    run = trial.launch_group(lambda answer, group: answer(torch.ones(1), group), group=group)
    expect(run.results == [None, 2, 2], "It is not the sum.")


total.safe_on_nccl(1, [in_a_group])
"""


@pytest.fixture
def beside_the_notebook(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield tmp_path / "exercises.py"
    (tmp_path / "exercises.py").unlink()
    load_local(tmp_path)


def test_every_released_exercise_keeps_its_lesson_and_its_points():
    for lesson, *exercises in map(str.split, POINTS.splitlines()):
        for name, points in (exercise.split("=") for exercise in exercises):
            assert (find(name).lesson, find(name).points) == (lesson, float(points)), name


def test_the_released_manuals_file_still_gives_full_and_partial_marks(beside_the_notebook):
    def largest(tensor):
        value = tensor.max()
        dist.all_reduce(value, op=dist.ReduceOp.MAX)
        return value

    def sends_everything(tensor):
        dist.all_reduce(tensor, op=dist.ReduceOp.MAX)
        return tensor.max()

    beside_the_notebook.write_text(FROM_THE_MANUAL)
    assert [check("largest", answer).score for answer in (largest, sends_everything)] == [4, 3]


def test_a_file_may_pass_arguments_by_position_as_the_manual_shows_them(beside_the_notebook):
    def group_total(x, group):
        dist.all_reduce(total := x.clone(), group=group)
        return total

    beside_the_notebook.write_text(BY_POSITION)
    report = check("group_total", group_total)
    assert report.score == 4, report
