"""What a user may do with a model whose weights ZeRO-3 has taken away."""

import copy
import io

import pytest
import torch
import torch.distributed as dist

from shardlab.errors import InputError
from shardlab.model import GPT, Config
from shardlab.parallel.zero import Zero3
from shardlab.trace import span
from tests.support import refereed

CONFIG = Config(vocab=11, positions=6, layers=2, width=5, heads=1)  # shards short and empty
TOKENS = torch.arange(6)[None]


def test_a_weight_can_be_printed_and_read_but_not_copied():
    def look():
        model = GPT(CONFIG)
        Zero3(model)
        weight = model.blocks[0].mlp.up.weight
        for _ in "before", "after a forward":
            assert "(20, 5), sharded by ZeRO-3" in str(weight) and weight.isnan().all()
            model(TOKENS)
        for duplicate in copy.deepcopy, lambda model: torch.save(model, io.BytesIO()):
            with pytest.raises(InputError, match="use its state_dict"):
                duplicate(model)
        seen = []
        model.blocks[0].register_forward_pre_hook(lambda *_: seen.append(str(weight)))
        model(TOKENS)
        return seen[0]

    assert refereed(look, ranks=2).results == [str(GPT(CONFIG).blocks[0].mlp.up.weight)] * 2


@pytest.mark.extended
def test_a_saved_state_dict_loads_into_a_plain_model_and_a_sharded_one():
    def save_and_load():
        trained, plain = GPT(CONFIG), GPT(CONFIG, seed=1)
        for piece in Zero3(trained).shards.values():
            piece.detach().add_(0.1 * dist.get_rank())
        torch.save(trained.state_dict(), file := io.BytesIO())
        state = torch.load(io.BytesIO(file.getvalue()))
        plain.load_state_dict(state)
        torch.testing.assert_close(plain(TOKENS), trained(TOKENS))
        for assign in False, True:
            other = GPT(CONFIG, seed=2)
            Zero3(other)
            other.load_state_dict(state, assign=assign)
            torch.testing.assert_close(other(TOKENS), plain(TOKENS))
        torch.testing.assert_close(other.blocks[1].state_dict(), plain.blocks[1].state_dict())
        with pytest.raises(RuntimeError, match="size mismatch for head.norm.bias"):
            other.load_state_dict(state | {"head.norm.bias": torch.zeros(7)})

    refereed(save_and_load, ranks=4)


@pytest.mark.extended
def test_bucket_bytes_and_overlap_are_obeyed():
    def backward():
        for name, size, overlap in (
            ("layers", 10**9, True),
            ("small", 1, True),
            ("late", 10**9, False),
        ):
            model = GPT(CONFIG)
            replicas = Zero3(model, bucket_bytes=size)
            loss = model(TOKENS).sum()
            with span(name):
                replicas.before_backward(overlap=overlap)
                loss.backward()
                replicas.after_backward()
                replicas.wait()

    trace = refereed(backward, ranks=2).trace
    layers, small, late = (
        ["reduce" in call.kind for call in trace.within(name).calls[0]]
        for name in ("layers", "small", "late")
    )
    assert sum(layers) == sum(late) == 5  # the tied table, the positions, two blocks and the head
    assert sum(small) == len(CONFIG.shapes())
    assert late == sorted(late) and layers != sorted(layers)
