"""Llama's family, packed documents, HSDP and evaluation, on T4s and on A100s."""

from functools import partial

import pytest

from shardlab.doctor import numerics
from shardlab.parallel.precision import DTYPES
from shardlab.train import Layout
from tests.cuda.test_trainer import on_nccl
from tests.gpu.cases import LLAMA_LAYOUTS, QWEN, error_of, packed_errors


@pytest.mark.parametrize("precision", DTYPES)
@pytest.mark.parametrize("layout", LLAMA_LAYOUTS, ids=str)
def test_a_llama_has_the_gradients_and_losses_of_one_process(layout, precision, machine, usable):
    machine(gpus=4, sm=80 if precision == "bf16" else 75)
    usable(4)
    outcome = on_nccl(layout.ranks, partial(error_of, (QWEN, layout), DTYPES[precision]))
    assert max(outcome.results.values()) < numerics.tolerance(DTYPES[precision])
    assert outcome.lines == []


@pytest.mark.parametrize("precision", DTYPES)
@pytest.mark.parametrize("layout", [Layout(pp=2), Layout(cp=2)], ids=str)
def test_packed_documents_are_masked_in_training_and_evaluation(layout, precision, machine, usable):
    machine(sm=80 if precision == "bf16" else 75)
    usable(2)
    outcome = on_nccl(2, partial(packed_errors, layout, DTYPES[precision]))
    assert max(outcome.results.values()) < numerics.tolerance(DTYPES[precision])
