"""A notebook's function reaches the ranks whatever torch or functools has wrapped it in."""

import pytest

import shardlab
from shardlab import torch_private
from shardlab.ranks.packing import pack, register_cell, unpack
from tests.support import needs_torchscript

CELL = """\
import functools, torch
from torch.autograd.function import once_differentiable
from torch.nn.attention import SDPBackend

class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x
    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        return 2 * grad

def once(x):
    return torch.autograd.grad(Double.apply(x.requires_grad_()), x)[0]

@torch.compile(backend="eager", fullgraph=True, dynamic=True)
def compiled(x):
    return 2 * x

if hasattr(torch.jit, "script"):
    @torch.jit.script
    def scripted(x):
        return 2 * x

@functools.cache
def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

def cached(x):
    return 2 * x * fibonacci(80) / fibonacci(80)

def with_a_renamed_enum(x, backend=SDPBackend.MATH):
    return 2 * x * (backend == SDPBackend.MATH)

@torch.no_grad()
def recursive(x, again=True):
    return recursive(2 * x, False) if again else x
"""


@pytest.fixture(scope="module")
def cell():
    register_cell("<cell 1>", "cell 1", CELL)
    exec(compile(CELL, "<cell 1>", "exec"), namespace := {"__name__": "__main__"})
    return namespace


@pytest.mark.parametrize("referee", [True, False])
@pytest.mark.parametrize(
    "name",
    [
        "once",
        "compiled",
        pytest.param("scripted", marks=needs_torchscript),
        "cached",
        "recursive",
        "with_a_renamed_enum",
    ],
)
def test_it_runs_on_a_rank(cell, name, referee):
    one = cell["torch"].ones(())
    assert shardlab.launch(cell[name], one, ranks=1, referee=referee, backend="gloo").results == [2]


def test_away_from_the_referee_it_is_still_compiled_and_with_its_options(cell):
    _, options = torch_private.compiled_from(unpack(pack(cell["compiled"])))
    assert options["fullgraph"] and options["dynamic"]


@needs_torchscript
def test_away_from_the_referee_it_is_still_scripted(cell):
    assert torch_private.scripted_from(unpack(pack(cell["scripted"])))
