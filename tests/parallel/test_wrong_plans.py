"""Fused layers, transformers' models and other optimizers give the right numbers, or an error."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from shardlab.errors import InputError
from shardlab.model import GPT, Config
from shardlab.parallel.context import apply_context_parallel
from shardlab.parallel.sequence import apply_sequence_parallel
from shardlab.parallel.shards import piece_of
from shardlab.parallel.tensor import apply_tensor_parallel, sum_partial_gradients
from shardlab.parallel.zero import Zero1, Zero3
from shardlab.train import Layout, Trainer, checkpoint
from tests.support import refereed

CONFIG = Config(vocab=32, positions=8, layers=1, width=16, heads=4)


class Fused(nn.Module):
    """A block with 4 query heads and 2 KV heads."""

    def __init__(self):
        super().__init__()
        self.head_dim = 4
        self.qkv, self.out = nn.Linear(16, 32), nn.Linear(16, 16)
        self.gate_up, self.down = nn.Linear(16, 12), nn.Linear(6, 16)

    def forward(self, x):
        heads = self.qkv(x).unflatten(-1, (-1, self.head_dim)).transpose(1, 2)
        q, kv = heads.chunk(2, 1)
        attended = F.scaled_dot_product_attention(
            q, *kv.chunk(2, 1), is_causal=True, enable_gqa=True
        )
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        gate, up = self.gate_up(x).chunk(2, -1)
        return x + self.down(F.silu(gate) * up)


class Declared(Fused):
    parallel_plan = {"qkv": "qkv", "out": "row", "gate_up": "gate_up", "down": "row"}


class FusedGPT(GPT):
    def __init__(self, config):
        super().__init__(config)
        self.blocks = nn.ModuleList([Declared()])


def assert_same_gradients(model, whole):
    sum_partial_gradients(model)
    for name, param in model.named_parameters():
        torch.testing.assert_close(param.grad, piece_of(whole.get_parameter(name).grad, param))


def refusal(function, *args, **kwargs):
    with pytest.raises(InputError) as caught:
        function(*args, **kwargs)
    return str(caught.value)


def test_fused_layers_match_one_process_with_their_roles_and_are_refused_without():
    def work():
        torch.manual_seed(0)
        whole, x = Fused(), torch.randn(2, 8, 16)
        model = copy.deepcopy(whole)
        with torch.device("meta"):
            empty = Fused()
        for fused in "qkv", "gate_up":
            for module in model, empty:
                wrong = Declared.parallel_plan | {fused: "column"}
                assert "wrong results" in refusal(apply_tensor_parallel, module, plan=wrong)
        apply_tensor_parallel(model, plan=Declared.parallel_plan)
        torch.testing.assert_close(model(x), whole(x))
        for each in model, whole:
            each(x).square().mean().backward()
        assert_same_gradients(model, whole)

    refereed(work, ranks=2)


@pytest.mark.extended
def test_a_fused_model_trains_as_one_process_does_and_resumes_in_another_layout(tmp_path):
    def work(layout, steps, folder):
        trainer = Trainer(CONFIG, layout, torch.device("cpu"), batch=4, seq=8, model=FusedGPT)
        if saved := checkpoint.latest(folder):
            checkpoint.load(trainer, saved)
        tokens = (torch.arange(32).view(4, 8) * 7 % 32)[trainer.mesh.dp.rank() :: layout.dp]
        found = [number for _ in steps for number in trainer.step(tokens, tokens, 0.05)]
        checkpoint.save(trainer, checkpoint.Progress(steps[-1]), folder)
        return found

    def run(layout, steps, name):
        return refereed(work, layout, steps, tmp_path / name, ranks=layout.ranks).results[0]

    found = run(Layout(tp=2, sp=True, dp=2, zero=1), [1, 2], "run")
    found += run(Layout(), [3], "run") + run(Layout(tp=2), [4, 5], "run")
    assert found == pytest.approx(run(Layout(), range(1, 6), "unbroken"), rel=1e-4)


@pytest.mark.parametrize("family", ["Llama", "Qwen3", "Phi3"])
def test_a_transformers_model_takes_its_own_tp_plan_or_is_refused_with_the_reason(family):
    def work():
        import transformers

        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4}
        sizes |= {"num_key_value_heads": 2, "num_hidden_layers": 2, "vocab_size": 32, "head_dim": 4}
        config = getattr(transformers, f"{family}Config")(**sizes, pad_token_id=0, eos_token_id=1)
        whole = transformers.AutoModelForCausalLM.from_config(config)
        model, tokens = copy.deepcopy(whole), torch.randint(32, (2, 8))
        for scheme in apply_sequence_parallel, apply_context_parallel:
            assert "load_model" in refusal(scheme, model, plan={"*.self_attn": "attention"})
        plan = model.tp_plan
        if family == "Phi3":  # its attention takes the number of heads from its config
            attention = {"*.qkv_proj": "qkv", "*.o_proj": "row"}
            assert "take sizes from" in refusal(apply_tensor_parallel, model, plan=attention)
            plan = {"*.gate_up_proj": "gate_up", "*.down_proj": "row"}
        if family == "Qwen3":
            without_norms = {name: style for name, style in plan.items() if "norm" not in name}
            assert "q_norm.weight is used" in refusal(
                apply_tensor_parallel, model, plan=without_norms
            )
        apply_tensor_parallel(model, plan=plan)
        for each in model, whole:
            each(tokens, labels=tokens).loss.backward()
        assert_same_gradients(model, whole)
        return sum(p.numel() for p in model.parameters()) < sum(
            p.numel() for p in whole.parameters()
        )

    assert refereed(work, ranks=2).results == [True, True]


@pytest.mark.parametrize("stage", [Zero1, Zero3])
def test_an_optimizer_that_needs_whole_matrices_refuses_shards(stage):
    def work():
        model = nn.Sequential(nn.Linear(4, 4, bias=False))
        shards = list(stage(model).shards.values())
        torch.optim.Muon([nn.Parameter(torch.ones(4, 4))]).step()
        torch.optim.AdamW(shards).step()
        return [refusal(kind(shards).step) for kind in (torch.optim.Muon, torch.optim.Adafactor)]

    assert all("ShardedMuon" in said for said in refereed(work, ranks=2).results[0])
