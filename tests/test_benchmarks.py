"""The benchmarks' peers still run, and do the same work as our code. Nothing here is timed."""

from dataclasses import replace

import pytest
import torch

import shardlab
from benchmarks import data_parallel, emulated_schemes, llama, pipelines, slicing
from shardlab.model import save_model, seeded, text_batch
from shardlab.schedule import generate

pytestmark = pytest.mark.extended


def second_losses(builders, *args):
    """The second step's loss also depends on the first step's gradients."""
    steps = [build(*args) for build in builders]
    return [[step(), step()][1] for step in steps]


def assert_same_losses(builders, *args, ranks=2):
    run = shardlab.launch(second_losses, builders, *args, ranks=ranks, referee=False)
    first, *others = run.results[0]
    assert others == pytest.approx([first] * len(others), rel=1e-4)


@pytest.mark.parametrize("strategy", ["Tensor", "Sequence"])
def test_dtensor_trains_as_our_tensor_parallelism_does(strategy):
    assert_same_losses(list(slicing.CONTESTS[strategy].values()))


@pytest.mark.parametrize("layout", llama.PEERS.values(), ids=llama.PEERS)
def test_transformers_trains_as_our_trainer_does(layout, tmp_path):
    save_model(llama.CONFIG, seeded(llama.CONFIG), tmp_path)
    assert_same_losses([llama.ours, llama.theirs], layout, tmp_path, ranks=layout.ranks)


def test_ddp_and_fsdp2_train_as_our_zero_does():
    names = [name for name in data_parallel.CONTENDERS if "DeepSpeed" not in name]
    names.remove(data_parallel.LIMIT)
    assert_same_losses([lambda name=name: data_parallel.build(name) for name in names])


def pipeline_gradients(name):
    schedule, gradients = generate(name, 2, pipelines.MICROBATCHES), []
    batch = text_batch(0, pipelines.MICROBATCHES, 128)
    for build in pipelines.ours, pipelines.theirs:
        stages = pipelines.own_stages(schedule)
        build(schedule, stages, *batch)()
        gradients.append([param.grad for stage in stages.values() for param in stage.parameters()])
    return gradients


@pytest.mark.parametrize("name", pipelines.PEERS)
def test_torch_pipelining_gives_our_gradients(name):
    for ours, theirs in shardlab.launch(pipeline_gradients, name, ranks=2, referee=False).results:
        torch.testing.assert_close(ours, theirs)


@pytest.mark.slow
@pytest.mark.parametrize("row", emulated_schemes.ROWS, ids=lambda r: f"{r.name}, {r.peer_name}")
def test_emulated_peers_do_about_as_much_work_as_our_trainer(row):
    config, layout = replace(row.config, layers=8), replace(row.layout, dp=8 // row.layout.ranks)
    (ours, _), (theirs, _) = (
        emulated_schemes.emulated(build, config, layout)
        for build in (emulated_schemes.ours, row.peer)
    )
    assert 0.7 < ours / theirs < 1.3  # emulated seconds, which do not depend on the machine
