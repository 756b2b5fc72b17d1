from tests.answers import right, wrong

ROW = "return g(F.linear(x, weight)) + bias"
SHARD = "return torch.cat([kind.chunk(ranks)[rank] for kind in fused.chunk(3)])"

ANSWERS = [
    wrong("mlp_forward", "no all-reduce", says="partial sum", edit=("dist.all_reduce(Y)", "pass")),
    wrong(
        "f_and_g",
        "input gradient not reduced",
        says="only this rank's partial sum",
        edit=("return summed(grad)", "return grad"),
    ),
    wrong(
        "f_and_g",
        "a reduce in both directions",
        says="p times too large",
        edit=("return grad\n", "return summed(grad)\n"),
    ),
    wrong(
        "f_and_g",
        "reduces in place",
        says="was changed|contiguous",
        edit=("tensor.clone(memory_format=torch.contiguous_format)", "tensor.contiguous()"),
    ),
    wrong(
        "f_and_g",
        "forgets the group",
        says=r"group \[1, 2, 3\]",
        edit=("total, group=group", "total"),
    ),
    right(
        "f_and_g",
        "without a Function",
        source="""
        def f_and_g(group=None):
            def total(t):
                t = t.detach().contiguous().clone()
                dist.all_reduce(t, group=group)
                return t

            def f(x):
                x = x + 0
                if x.requires_grad:
                    x.register_hook(total)
                return x

            return f, lambda term: total(term) + (term - term.detach())
        """,
    ),
    wrong(
        "row_parallel_linear",
        "bias before the reduce",
        says="once on each rank",
        edit=(ROW, "return g(F.linear(x, weight, bias))"),
    ),
    wrong(
        "row_parallel_linear",
        "no reduce",
        says="only this rank's partial sum",
        edit=(ROW, "return F.linear(x, weight, bias)"),
    ),
    wrong(
        "row_parallel_linear",
        "a share of the bias on each rank",
        says="full bias",
        edit=(ROW, "return g(F.linear(x, weight, bias / dist.get_world_size(group)))"),
    ),
    wrong(
        "row_parallel_linear",
        "a reduce in both directions",
        says="p times too large",
        edit=(ROW, "return g(_(F.linear(x, weight))) + bias"),
    ),
    wrong(
        "row_parallel_linear",
        "gathers the whole weight",
        says="Gather neither",
        source="""
        def row_parallel_linear(x, weight, bias, group=None):
            def whole(t):
                parts = [torch.empty_like(t) for _ in range(dist.get_world_size(group))]
                dist.all_gather(parts, t.detach().contiguous(), group=group)
                parts[dist.get_rank(group)] = t
                return torch.cat(parts, -1)

            return F.linear(whole(x), whole(weight), bias)
        """,
    ),
    right(
        "row_parallel_linear",
        "reduces behind autograd's back",
        source="""
        def row_parallel_linear(x, weight, bias, group=None):
            y = (x @ weight.T).contiguous()
            dist.all_reduce(y.detach(), group=group)
            return y + bias
        """,
    ),
    wrong(
        "qkv_shard",
        "split contiguously",
        says="mixes queries",
        edit=(SHARD, "return fused.chunk(ranks)[rank].clone()"),
    ),
    wrong(
        "qkv_shard",
        "every p-th row",
        says="breaks the heads apart",
        edit=(SHARD, "return fused[rank::ranks].clone()"),
    ),
    wrong(
        "qkv_shard", "ranks in reverse", says="this rank's heads", edit=("[rank]", "[-1 - rank]")
    ),
    right(
        "qkv_shard",
        "by a view",
        edit=(SHARD, "return fused.unflatten(0, (3, ranks, -1))[:, rank].flatten(0, 1).clone()"),
    ),
    wrong("parallel_attention", "no f", says="only this rank's partial sum", edit=("f(x)", "x")),
    wrong(
        "parallel_attention",
        "not causal",
        says="see the future",
        edit=("is_causal=True", "is_causal=False"),
    ),
    wrong(
        "parallel_attention",
        "all the heads on each rank",
        says="1/p of them",
        edit=("(-1, head_dim)", "(heads, -1)"),
    ),
    wrong(
        "parallel_attention",
        "an f for each projection",
        says="share one f",
        edit=(
            "F.linear(f(x), qkv, qkv_bias).chunk(3, dim=-1)",
            "[F.linear(f(x), w, b) for w, b in zip(qkv.chunk(3), qkv_bias.chunk(3))]",
        ),
    ),
    right(
        "parallel_attention",
        "with explicit scores",
        edit=(
            "F.scaled_dot_product_attention(q, k, v, is_causal=True)",
            "(q @ k.mT / head_dim**0.5 + torch.full((x.size(1),) * 2, -1e9).triu(1)).softmax(-1) @ v",
        ),
    ),
    wrong(
        "vocab_cross_entropy",
        "no global maximum",
        says="same maximum",
        edit=("dist.all_reduce(top, op=dist.ReduceOp.MAX, group=group)", ""),
    ),
    wrong(
        "vocab_cross_entropy",
        "no maximum at all",
        says="overflowed",
        edit=("logits - top[:, None]", "logits"),
    ),
    wrong(
        "vocab_cross_entropy",
        "an off-shard target picks column 0",
        says="another rank must add exactly 0",
        edit=("[:, 0] * here", "[:, 0]"),
    ),
    wrong(
        "vocab_cross_entropy",
        "counts padding",
        says="Padding was counted",
        edit=("losses[targets != IGNORE]", "losses"),
    ),
    wrong(
        "vocab_cross_entropy",
        "gathers the full logits",
        says="Do not gather",
        source="""
        def vocab_cross_entropy(logits, targets, start, group=None):
            vocab = torch.tensor(logits.size(1))
            dist.all_reduce(vocab, group=group)
            padded = F.pad(logits, (start, int(vocab) - start - logits.size(1)))
            return F.cross_entropy(f_and_g(group)[1](padded), targets, reduction="sum")
        """,
    ),
    right(
        "vocab_cross_entropy",
        "from each rank's log-sum-exp",
        source="""
        def vocab_cross_entropy(logits, targets, start, group=None):
            g, lse = f_and_g(group)[1], logits.logsumexp(-1)
            top = lse.detach().clone()
            dist.all_reduce(top, dist.ReduceOp.MAX, group=group)
            hot = targets[:, None] == torch.arange(start, start + logits.size(1))
            total = top + g((lse - top).exp()).log()
            return total[targets >= 0].sum() - g((logits * hot).sum())
        """,
    ),
    right(
        "f_and_g",
        "a cold reader's f that returns its input",
        source="""
        def f_and_g(group=None):
            def total(t):
                t = t.contiguous().clone()
                dist.all_reduce(t, group=group)
                return t

            class Enter(torch.autograd.Function):
                @staticmethod
                def forward(ctx, x):
                    return x

                @staticmethod
                def backward(ctx, grad):
                    return total(grad)

            class Leave(torch.autograd.Function):
                @staticmethod
                def forward(ctx, x):
                    return total(x)

                @staticmethod
                def backward(ctx, grad):
                    return grad

            return Enter.apply, Leave.apply
        """,
    ),
    wrong(
        "f_and_g",
        "a cold reader's hook on the input itself",
        says="other use was summed",
        source="""
        def f_and_g(group=None):
            def total(t):
                t = t.clone(memory_format=torch.contiguous_format)
                dist.all_reduce(t, group=group)
                return t

            def f(x):
                x.register_hook(total)
                return x

            def g(x):
                return x + (total(x.detach()) - x.detach())

            return f, g
        """,
    ),
    right(
        "row_parallel_linear",
        "a cold reader's plain product",
        source="""
        def row_parallel_linear(x, weight, bias, group=None):
            return f_and_g(group)[1](x @ weight.T) + bias
        """,
    ),
    wrong(
        "row_parallel_linear",
        "a cold reader's share of the bias on each rank",
        says="full bias",
        source="""
        def row_parallel_linear(x, weight, bias, group=None):
            return f_and_g(group)[1](F.linear(x, weight, bias / dist.get_world_size(group)))
        """,
    ),
    right(
        "qkv_shard",
        "a cold reader's unflattened rows",
        source="""
        def qkv_shard(fused, rank, ranks):
            return fused.unflatten(0, (3, ranks, -1))[:, rank].flatten(0, 1).clone()
        """,
    ),
    wrong(
        "qkv_shard",
        "a cold reader's every p-th row",
        says="breaks the heads apart",
        source="""
        def qkv_shard(fused, rank, ranks):
            return fused[rank::ranks].clone()
        """,
    ),
    right(
        "parallel_attention",
        "a cold reader's one view for q, k and v",
        source="""
        def parallel_attention(x, qkv, qkv_bias, out, out_bias, heads, group=None):
            b, s, h = x.shape
            fused = F.linear(f_and_g(group)[0](x), qkv, qkv_bias)
            q, k, v = fused.view(b, s, 3, -1, h // heads).permute(2, 0, 3, 1, 4)
            y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
            return row_parallel_linear(y.transpose(1, 2).reshape(b, s, -1), out, out_bias, group)
        """,
    ),
    wrong(
        "parallel_attention",
        "a cold reader's heads divided by the world's size",
        says=r"group \[1, 2, 3\]",
        source="""
        def parallel_attention(x, qkv, qkv_bias, out, out_bias, heads, group=None):
            b, s, h = x.shape
            fused = F.linear(f_and_g(group)[0](x), qkv, qkv_bias)
            q, k, v = fused.view(b, s, 3, heads // dist.get_world_size(), -1).permute(
                2, 0, 3, 1, 4
            )
            y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
            return row_parallel_linear(y.transpose(1, 2).reshape(b, s, -1), out, out_bias, group)
        """,
    ),
    right(
        "vocab_cross_entropy",
        "a cold reader's log-sum-exp of each shard",
        source="""
        def vocab_cross_entropy(logits, targets, start, group=None):
            _, g = f_and_g(group)
            real = targets != IGNORE
            logits, local = logits[real], targets[real] - start
            lse = logits.logsumexp(-1)
            top = lse.detach().clone()
            dist.all_reduce(top, op=dist.ReduceOp.MAX, group=group)
            here = (local >= 0) & (local < logits.size(1))
            return (g((lse - top).exp()).log() + top).sum() - g(logits[here, local[here]].sum())
        """,
    ),
    wrong(
        "vocab_cross_entropy",
        "a cold reader's one maximum for all tokens",
        says="of each token",
        source="""
        def vocab_cross_entropy(logits, targets, start, group=None):
            _, g = f_and_g(group)
            top = logits.detach().max()
            dist.all_reduce(top, op=dist.ReduceOp.MAX, group=group)
            local, z = targets - start, logits - top
            here = (local >= 0) & (local < logits.size(1))
            picked = z.gather(1, (local * here)[:, None])[:, 0] * here
            return (g(z.exp().sum(-1)).log() - g(picked))[targets != IGNORE].sum()
        """,
    ),
    wrong(
        "row_parallel_linear",
        "a detached weight's share",
        says="gradient of `weight`",
        without="too large",
        edit=("x, weight))", "x, (weight + weight.detach()) / 2))"),
    ),
    wrong(
        "row_parallel_linear",
        "reduces twice",
        says="one all-reduce of the output",
        without="Gather",
        edit=(ROW, "return g(F.linear(x, weight) / 2) + g(F.linear(x, weight) / 2) + bias"),
    ),
    wrong(
        "row_parallel_linear",
        "twice the bias in a group of one",
        says=r"group \[2\]",
        without="pass `group`",
        edit=("+ bias", "+ bias * (1 if dist.get_world_size(group) > 1 else 2)"),
    ),
    wrong(
        "parallel_attention",
        "keys and values swapped",
        says="the output at",
        without="1/p",
        edit=("q, k, v = (", "q, v, k = ("),
    ),
    wrong(
        "parallel_attention",
        "no reduce",
        says="partial sum of this rank's heads",
        edit=(
            "row_parallel_linear(mixed.transpose(1, 2).flatten(2), out, out_bias, group)",
            "F.linear(mixed.transpose(1, 2).flatten(2), out, out_bias)",
        ),
    ),
    right(
        "vocab_cross_entropy",
        "finds the maximum by torch's differentiable all-reduce",
        edit=(
            "dist.all_reduce(top, op=dist.ReduceOp.MAX, group=group)",
            "from torch.distributed.nn.functional import all_reduce\n\n    top = all_reduce(top, dist.ReduceOp.MAX, group or dist.group.WORLD)",
        ),
    ),
    wrong(
        "vocab_cross_entropy",
        "an off-shard target picks the nearest column",
        says="another rank must add exactly 0",
        without="same maximum",
        edit=(
            "((targets - start) * here)[:, None])[:, 0] * here",
            "(targets - start).clamp(0, logits.size(1) - 1)[:, None])[:, 0]",
        ),
    ),
    wrong(
        "vocab_cross_entropy",
        "forgets the logarithm",
        says="the loss is",
        without="maximum|exactly 0",
        edit=(".log()", ""),
    ),
    wrong(
        "vocab_cross_entropy",
        "masks with minus infinity",
        says="the loss is (nan|inf)",
        without="overflowed",
        edit=("[:, 0] * here", "[:, 0].masked_fill(~here, -torch.inf)"),
    ),
    wrong(
        "vocab_cross_entropy",
        "reduces its sums twice",
        says="four numbers per token",
        without="Do not gather",
        edit=(
            "    return losses[",
            "    losses = (losses + g(shifted.exp().sum(-1)).log() - g(picked)) / 2\n    return losses[",
        ),
    ),
]
