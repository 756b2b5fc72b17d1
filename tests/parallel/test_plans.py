"""The slicing schemes on models that they do not know by heart."""

import copy
import warnings
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from shardlab.errors import InputError
from shardlab.model import GPT, MLP, Attention, MoE
from shardlab.parallel.context import apply_context_parallel
from shardlab.parallel.expert import apply_expert_parallel
from shardlab.parallel.sequence import apply_sequence_parallel
from shardlab.parallel.shards import cuts, piece_of
from shardlab.parallel.tensor import (
    apply_tensor_parallel,
    sum_partial_gradients,
    vocab_parallel_loss,
)
from tests.architectures import LLAMA, Stranger
from tests.parallel.sliced import DENSE, SPARSE, batch, lively, worst_error
from tests.support import refereed

SCHEMES = apply_tensor_parallel, apply_sequence_parallel, apply_context_parallel


@pytest.mark.extended
@pytest.mark.parametrize(
    "layout",
    [
        {"tp": 2},
        {"tp": 2, "sp": True, "recompute": True},
        {"tp": 4, "sp": True},
        {"cp": 3},
        {"cp": 2, "method": "ulysses"},
        {"ep": 2, "tp": 2, "sp": True},
    ],
    ids=str,
)
def test_llama_and_an_unknown_architecture_match_one_process(layout):
    def errors():
        llama = replace(SPARSE if "ep" in layout else DENSE, **LLAMA)
        return worst_error(llama, **layout), worst_error(SPARSE, **layout, architecture=Stranger)

    ranks = layout.get("ep", 1) * layout.get("cp", 1) * layout.get("tp", 1)
    assert all(error < 1e-8 for found in refereed(errors, ranks=ranks).results for error in found)


class Squared(MLP):
    def forward(self, x):
        return self.down(F.relu(self.up(x)).square())


class Doubled(Attention):
    def forward(self, x, positions=None, documents=None):
        return 2 * super().forward(x, positions, documents)


class Halved(MoE):
    def forward(self, x):
        return super().forward(x) / 2


def subclassed(config):
    model = GPT(config)
    model.blocks[0].attention.__class__ = Doubled
    model.blocks[0].mlp.__class__ = Halved if config.experts else Squared
    return model


@pytest.mark.extended
def test_a_subclass_keeps_its_own_forward_under_every_scheme():
    def errors():
        layouts = [{"tp": 2}, {"tp": 2, "sp": True}, {"cp": 2}]
        found = [worst_error(DENSE, **layout, architecture=subclassed) for layout in layouts]
        return [*found, worst_error(SPARSE, ep=2, architecture=subclassed)]

    assert all(error < 1e-8 for found in refereed(errors, ranks=2).results for error in found)


def test_no_scheme_patches_a_method_and_printing_shows_what_was_cut():
    def printed():
        model = GPT(SPARSE)
        for apply in apply_expert_parallel, apply_sequence_parallel, apply_context_parallel:
            apply(model)
        for layer in model.modules():
            assert not [name for name in vars(layer) if callable(getattr(type(layer), name, None))]
        return str(model)

    text = refereed(printed, ranks=2).results[0]
    assert "(q): ColumnParallelLinear(in_features=24, out_features=12 of 24)" in text
    assert "(out): RowParallelLinear(in_features=12 of 24, out_features=24)" in text
    assert "VocabParallelEmbedding(27 of 53, 24)" in text and "up_weight=(6, 18, 24)" in text
    assert "ring attention over 2 ranks" in text and "AllToAllDispatcher(ranks=2" in text


def _emptied_and_loaded(model):
    state = copy.deepcopy(model.state_dict())
    model.to_empty(device="cpu").load_state_dict(state)
    return model


def _assigned(model):
    model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
    model.tie()
    return model


def _swapped(model):
    torch.__future__.set_swap_module_params_on_conversion(True)
    model.double()
    torch.__future__.set_swap_module_params_on_conversion(False)
    return model


def test_cuts_and_partial_gradients_survive_whatever_replaces_the_tensors():
    def compare():
        group, whole = dist.new_group(), lively(DENSE)
        tokens, targets = batch(0, DENSE, 2)
        F.cross_entropy(whole(tokens).mT, targets, reduction="sum").backward()
        for change in copy.deepcopy, _emptied_and_loaded, _assigned, _swapped:
            model = lively(DENSE)
            apply_sequence_parallel(model, group)
            model = change(model)
            vocab_parallel_loss(model(tokens), targets, DENSE.vocab, group).backward()
            sum_partial_gradients(model)
            for name, param in model.named_parameters():
                expected = piece_of(whole.get_parameter(name).grad, param)
                torch.testing.assert_close(param.grad, expected, msg=f"{change.__name__}: {name}")
            assert model.head.norm.weight.partial_over is group

    refereed(compare, ranks=2)


def own_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.LayerNorm(6), nn.Linear(6, 9), nn.Tanh(), nn.Linear(9, 6)).double()


def test_an_unknown_model_is_refused_and_a_plan_cuts_it():
    def compare():
        for apply in (*SCHEMES, apply_expert_parallel):
            with pytest.raises(InputError, match="nothing to change in this Sequential.*plan="):
                apply(own_model())
        with pytest.raises(InputError, match='the role "mixture"'):
            apply_expert_parallel(GPT(DENSE))
        x = torch.randn(2, 4, 6, generator=torch.Generator().manual_seed(0)).double()
        for apply, parts in (apply_tensor_parallel, 1), (apply_sequence_parallel, 2):
            whole, model, own = own_model(), own_model(), dist.get_rank() % parts
            apply(model, plan={"1": "column", "3": "row"})
            expected, out = whole(x), model(x.chunk(parts, 1)[own])
            (expected.square().sum() + out.square().sum()).backward()
            sum_partial_gradients(model)
            torch.testing.assert_close(out, expected.chunk(parts, 1)[own])
            for name, param in model.named_parameters():
                wanted = piece_of(whole.get_parameter(name).grad, param)
                torch.testing.assert_close(param.grad, wanted)
        return len(model[1].weight)

    assert refereed(compare, ranks=2).results == [5, 4]


class Adapted(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Learned(MLP):
    def __init__(self, config):
        super().__init__(config)
        self.slope = nn.PReLU()

    def forward(self, x):
        return self.down(self.slope(self.up(x)))


def test_a_plan_that_would_change_the_result_is_refused_and_the_model_left_whole():
    def refusals():
        twice = nn.Linear(4, 4)
        cases = [
            (own_model(), {"1": "column", "4": "row"}, "'4' matches nothing"),
            (own_model(), {"1": "sideways"}, "unknown role 'sideways': use one of column"),
            (own_model(), {"1": "column", "0": "row"}, "this LayerNorm is not a plain nn.Linear"),
            (own_model(), {"1": "heads"}, "head_dim"),
            (nn.Sequential(Adapted(4, 4)), {"0": "column"}, "this Adapted is not a plain"),
            (nn.Sequential(twice, twice), {"0": "column"}, "0 and 1 are one layer"),
            (nn.Linear(4, 4), {"": "column"}, "wrap it"),
            (GPT(DENSE), {"head.out": "whole"}, "embed.tokens.weight and head.out.weight are one"),
            (Learned(DENSE), None, 'slope.weight has no role .* "partial"'),
        ]
        for model, plan, message in cases:
            with pytest.raises(InputError, match=message):
                apply_tensor_parallel(model, plan=plan)
            assert not any(cuts(param) for param in model.parameters())
        apply_tensor_parallel(model, plan={"slope": "partial"})
        assert model.slope.weight.partial_over is dist.group.WORLD

        model = GPT(SPARSE)
        for apply in apply_context_parallel, apply_expert_parallel:
            apply(model)
            with pytest.raises(InputError, match="already"):
                apply(model)

    refereed(refusals, ranks=2)


def test_layers_that_no_plan_names_are_not_passed_over_in_silence():
    def warned():
        for apply in SCHEMES:
            model = GPT(DENSE)
            model.blocks.append(nn.Linear(24, 24))
            with pytest.warns(UserWarning, match="leaves blocks.1.weight alone"):
                apply(copy.deepcopy(model))
            with warnings.catch_warnings(action="error"):
                apply(model, plan={"blocks.1": "whole"})
        model = GPT(DENSE)
        model.blocks[0].attention.core = F.scaled_dot_product_attention
        with pytest.warns(UserWarning, match="replaces your blocks.0.attention.core"):
            apply_context_parallel(model)

    refereed(warned, ranks=2)


def test_a_hook_on_a_column_layer_still_runs():
    def compare():
        x, outputs = torch.ones(1, 4, 24).double().cumsum(1).cos(), []
        for cut in False, True:
            layer = lively(DENSE).blocks[0].attention
            layer.v.register_forward_hook(lambda _, inputs, output: 3 * output)
            if cut:
                apply_tensor_parallel(layer)
            outputs.append(layer(x))
        torch.testing.assert_close(*outputs)

    refereed(compare, ranks=2)
