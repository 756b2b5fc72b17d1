from tests.answers import right, wrong

SCATTER = "dist.reduce_scatter_single(own, flat, group=group)"
BY_ALL_REDUCE = (
    "dist.all_reduce(flat, group=group); own = flat.chunk(p)[dist.get_rank(group)].clone()"
)
SEED = "seed * ranks + rank"
TORCHS = """from torch.distributed import _functional_collectives as torchs

            def g(x):
                return torchs.all_gather_single(x, 1, group or dist.group.WORLD)

            def g_bar(x):
                return torchs.reduce_scatter_single(x, "sum", 1, group or dist.group.WORLD)
"""


def hiding(kept, whole):
    """Edits by which `gathered_linear` keeps `kept`, and gets the input back as `whole`."""
    return [
        ("return F.linear(g(x)", f"ctx.hidden = {kept}\n            return F.linear(g(x)"),
        ("rows.T @ g(x)", f"rows.T @ {whole}"),
    ]


ANSWERS = [
    wrong(
        "scatter_tokens",
        "does not rearrange",
        says="Rearrange the tokens",
        edit=("torch.cat(parts)", "partial_sum.view(-1, *output.shape[1:])"),
    ),
    wrong(
        "g_and_g_bar",
        "views the gathered buffer",
        says="dimension 0",
        edit=("torch.cat(flat.chunk(p), dim=1)", "flat.view(len(x), -1, x.size(2)).clone()"),
    ),
    wrong(
        "g_and_g_bar",
        "slices going back",
        says="only this rank's partial sum",
        edit=(
            "paired(gather, scatter)",
            "paired(gather, lambda t: t.chunk(p, 1)[dist.get_rank(group)])",
        ),
    ),
    wrong(
        "g_and_g_bar", "averages", says="That is the mean", edit=("return own", "return own / p")
    ),
    wrong(
        "g_and_g_bar",
        "an all-reduce and a slice",
        says="twice as much",
        edit=(SCATTER, BY_ALL_REDUCE),
    ),
    right(
        "g_and_g_bar",
        "by all-to-all",
        edit=(
            SCATTER,
            "got = torch.empty_like(flat); dist.all_to_all_single(got, flat, group=group); own "
            "= sum(got.chunk(p))",
        ),
    ),
    wrong(
        "gathered_linear",
        "saves the gathered input",
        says="gathered input saved",
        edit=("return Gathered.apply(x, weight, bias)", "return F.linear(g(x), weight, bias)"),
    ),
    wrong(
        "gathered_linear",
        "input gradient not reduced",
        says="only this rank's partial sum",
        edit=(
            "g_bar(grad @ weight)",
            "(grad @ weight).chunk(dist.get_world_size(group), 1)[dist.get_rank(group)]",
        ),
    ),
    wrong(
        "gathered_linear",
        "weight gradient from the shard",
        says="only this rank's tokens",
        edit=(
            "rows.T @ g(x).flatten(0, 1)",
            "grad.chunk(dist.get_world_size(group), 1)[dist.get_rank(group)].flatten(0, 1).T @ "
            "x.flatten(0, 1)",
        ),
    ),
    wrong(
        "gathered_linear",
        "hides the gathered input in a NumPy array",
        says="outside tensors",
        edit=hiding("g(x).detach().numpy().copy()", "torch.tensor(ctx.hidden)"),
    ),
    wrong(
        "gathered_linear",
        "hides the gathered input in a list",
        says="outside tensors",
        edit=hiding("g(x).tolist()", "torch.tensor(ctx.hidden, dtype=x.dtype)"),
    ),
    right(
        "gathered_linear",
        "keeps its own shard in a NumPy array",
        edit=hiding("x.detach().numpy().copy()", "g(torch.tensor(ctx.hidden))"),
    ),
    right(
        "gathered_linear",
        "by saved-tensor hooks",
        source="""
        def gathered_linear(x, weight, bias, group=None):
            g, shard = g_and_g_bar(group)[0], x.detach()
            whole = g(x)
            address = whole.data_ptr()

            def pack(t):
                return tuple(t.shape) if t.data_ptr() == address else t

            def unpack(t):
                return g(shard).view(t) if isinstance(t, tuple) else t

            with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
                return F.linear(whole, weight, bias)
        """,
    ),
    wrong(
        "sp_block",
        "biases before the sum",
        says="before the sum",
        edit=[
            ('w["out"])) + w["out_bias"]', 'w["out"], w["out_bias"]))'),
            ('w["down"])) + w["down_bias"]', 'w["down"], w["down_bias"]))'),
        ],
    ),
    wrong(
        "sp_block",
        "plain column layers",
        says="keep a gathered input",
        edit=(
            'gathered_linear(normed, w["up"], w["up_bias"], group)',
            'F.linear(_(normed), w["up"], w["up_bias"])',
        ),
    ),
    wrong(
        "sp_block",
        "residual from the norm",
        says="residual",
        edit=("return x + g_bar", "return normed + g_bar"),
    ),
    right("sp_block", "with products", edit=('F.linear(mixed, w["out"])', 'mixed @ w["out"].T')),
    wrong(
        "finish_gradients",
        "averages",
        says="That is the mean",
        edit=("totals, group=group", "totals, dist.ReduceOp.AVG, group=group"),
    ),
    wrong(
        "finish_gradients",
        "norms only",
        says="outside the regions",
        edit=(', "out_bias", "down_bias"', ""),
    ),
    wrong(
        "finish_gradients",
        "every gradient",
        says="complete already",
        source="""
        def finish_gradients(w, group=None):
            for piece in w.values():
                dist.all_reduce(piece.grad, group=group)
        """,
    ),
    wrong(
        "finish_gradients",
        "a message each",
        says="made 6 calls",
        edit=(
            "dist.all_reduce(totals, group=group)",
            "[dist.all_reduce(t, group=group) for t in totals]",
        ),
    ),
    right(
        "finish_gradients",
        "replaces the gradients",
        edit=("w[name].grad.copy_(total)", "w[name].grad = total"),
    ),
    wrong("shard_dropout", "the same mask on every shard", says="same mask", edit=(SEED, "seed")),
    wrong(
        "shard_dropout",
        "seed plus rank",
        says="Rank 1 on call 0 and rank 0 on call 1",
        edit=(SEED, "seed + rank"),
    ),
    wrong(
        "shard_dropout",
        "reseeds the global generator",
        says="global generator",
        edit=("torch.Generator(x.device).manual_seed", "torch.manual_seed"),
    ),
    wrong("shard_dropout", "does not scale", says="Scale what is kept", edit=(" / (1 - rate)", "")),
    right(
        "shard_dropout",
        "on a forked generator",
        source="""
        def shard_dropout(x, rate, seed, rank, ranks):
            with torch.random.fork_rng():
                torch.manual_seed(hash((seed, rank)) % 2**32)
                return F.dropout(x, rate)
        """,
    ),
    right(
        "g_and_g_bar",
        "a cold reader's collectives on lists",
        source="""
        def g_and_g_bar(group=None):
            p = dist.get_world_size(group)

            def gather(x):
                parts = [torch.empty(x.shape, dtype=x.dtype, device=x.device) for _ in range(p)]
                dist.all_gather(parts, x.contiguous(), group=group)
                return torch.cat(parts, 1)

            def scatter(x):
                parts = [t.contiguous() for t in x.chunk(p, 1)]
                out = torch.empty_like(parts[0])
                dist.reduce_scatter(out, parts, group=group)
                return out

            def pair(there, back):
                class Op(torch.autograd.Function):
                    forward = staticmethod(lambda ctx, x: there(x))
                    backward = staticmethod(lambda ctx, grad: back(grad))

                return Op.apply

            return pair(gather, scatter), pair(scatter, gather)
        """,
    ),
    wrong(
        "g_and_g_bar",
        "a cold reader's no messages going back",
        says="only this rank's partial sum",
        source="""
        def g_and_g_bar(group=None):
            p, rank = dist.get_world_size(group), dist.get_rank(group)

            def g(x):
                parts = [torch.empty(x.shape, dtype=x.dtype) for _ in range(p)]
                dist.all_gather(parts, x.detach().contiguous(), group=group)
                parts[rank] = x
                return torch.cat(parts, 1)

            def g_bar(x):
                parts = [t.contiguous() for t in x.detach().chunk(p, 1)]
                out = torch.empty_like(parts[0])
                dist.reduce_scatter(out, parts, group=group)
                return out - parts[rank] + x.chunk(p, 1)[rank]

            return g, g_bar
        """,
    ),
    right(
        "gathered_linear",
        "a cold reader's checkpoint round the gather",
        source="""
        def gathered_linear(x, weight, bias, group=None):
            from torch.utils.checkpoint import checkpoint

            g, _ = g_and_g_bar(group)
            return checkpoint(lambda x: F.linear(g(x), weight, bias), x, use_reentrant=False)
        """,
    ),
    right(
        "sp_block",
        "a cold reader's plain products",
        source="""
        def sp_block(x, w, head_dim, group=None):
            _, g_bar = g_and_g_bar(group)
            y = F.layer_norm(x, x.shape[-1:], w["norm1"], w["norm1_bias"])
            y = causal_heads(gathered_linear(y, w["qkv"], w["qkv_bias"], group), head_dim)
            x = x + g_bar(y @ w["out"].T) + w["out_bias"]
            y = F.layer_norm(x, x.shape[-1:], w["norm2"], w["norm2_bias"])
            y = F.gelu(gathered_linear(y, w["up"], w["up_bias"], group), approximate="tanh")
            return x + g_bar(y @ w["down"].T) + w["down_bias"]
        """,
    ),
    wrong(
        "sp_block",
        "a cold reader's detached biases",
        says="no gradient reached `out_bias`",
        source="""
        def sp_block(x, w, head_dim, group=None):
            _, g_bar = g_and_g_bar(group)
            p = dist.get_world_size(group)
            y = F.layer_norm(x, x.shape[-1:], w["norm1"], w["norm1_bias"])
            y = causal_heads(gathered_linear(y, w["qkv"], w["qkv_bias"], group), head_dim)
            x = x + g_bar(F.linear(y, w["out"], w["out_bias"].detach() / p))
            y = F.layer_norm(x, x.shape[-1:], w["norm2"], w["norm2_bias"])
            y = F.gelu(gathered_linear(y, w["up"], w["up_bias"], group), approximate="tanh")
            return x + g_bar(F.linear(y, w["down"], w["down_bias"].detach() / p))
        """,
    ),
    right(
        "finish_gradients",
        "a cold reader's flat buffer",
        source="""
        def finish_gradients(w, group=None):
            names = [n for n in w if n.startswith("norm") or n in ("out_bias", "down_bias")]
            flat = torch.cat([w[n].grad for n in names])
            dist.all_reduce(flat, group=group)
            for n, grad in zip(names, flat.chunk(len(names))):
                w[n].grad = grad
        """,
    ),
    wrong(
        "finish_gradients",
        "a cold reader's choice by shape",
        says="complete already",
        source="""
        def finish_gradients(w, group=None):
            grads = [t.grad for t in w.values() if t.shape == w["norm1"].shape]
            flat = torch.stack(grads)
            dist.all_reduce(flat, group=group)
            for grad, total in zip(grads, flat):
                grad.copy_(total)
        """,
    ),
    right(
        "shard_dropout",
        "a cold reader's forked generator",
        source="""
        def shard_dropout(x, rate, seed, rank, ranks):
            with torch.random.fork_rng():
                torch.manual_seed(seed * ranks + rank)
                return F.dropout(x, rate)
        """,
    ),
    wrong(
        "shard_dropout",
        "a cold reader's seeds a thousand apart",
        says="call 1000 have the same mask",
        source="""
        def shard_dropout(x, rate, seed, rank, ranks):
            stream = torch.Generator(x.device).manual_seed(seed + 1000 * rank)
            return (
                x * (torch.rand(x.shape, generator=stream, device=x.device) >= rate) / (1 - rate)
            )
        """,
    ),
    wrong(
        "g_and_g_bar",
        "gathers twice",
        says="one all-gather in each pass",
        without="twice as much",
        edit=(
            "return torch.cat(flat.chunk(p), dim=1)",
            "dist.all_gather_single(flat, x.contiguous(), group=group)\n        return "
            "torch.cat(flat.chunk(p), dim=1)",
        ),
    ),
    wrong(
        "g_and_g_bar",
        "calls torch's differentiable collectives",
        says="does this exercise's work",
        source=f"""
        def g_and_g_bar(group=None):
            {TORCHS}
            return g, g_bar
        """,
    ),
    right(
        "gathered_linear",
        "a checkpoint round torch's differentiable all-gather",
        source=f"""
        def gathered_linear(x, weight, bias, group=None):
            from torch.utils.checkpoint import checkpoint

            {TORCHS}
            return checkpoint(lambda x: F.linear(g(x), weight, bias), x, use_reentrant=False)
        """,
    ),
    wrong(
        "gathered_linear",
        "averages the bias's gradient",
        says="gradient of `bias`",
        without="only this rank's",
        edit=("rows.sum(0)", "rows.mean(0)"),
    ),
    wrong(
        "gathered_linear",
        "keeps the output twice",
        says="more bytes are alive",
        without="gathered input saved",
        edit=(
            "return F.linear(g(x), weight, bias)",
            "out = F.linear(g(x), weight, bias)\n            ctx.hidden = torch.cat([out, "
            "out])\n            return out",
        ),
    ),
    right(
        "sp_block",
        "leaves by torch's differentiable reduce-scatter",
        edit=("_, g_bar = g_and_g_bar(group)", TORCHS.replace("\n" + 8 * " ", "\n")),
    ),
    wrong(
        "sp_block",
        "the exact GELU",
        says="exact GELU",
        without="residual",
        edit=(', approximate="tanh"', ""),
    ),
    wrong(
        "sp_block",
        "the first norm twice",
        says="the output at",
        without="residual|GELU|bias was",
        edit=('w["norm2"], w["norm2_bias"]', 'w["norm1"], w["norm1_bias"]'),
    ),
    wrong(
        "sp_block",
        "saves a needless product",
        says="it saves",
        without="gathered input",
        edit=("F.linear(hidden,", "F.linear(hidden * torch.ones_like(hidden),"),
    ),
    wrong(
        "finish_gradients",
        "adds the total to the term",
        says="gradient of norm1",
        without="outside the regions|mean",
        edit=("copy_(total)", "add_(total)"),
    ),
]

EQUIVALENT = {
    "shard_dropout": {
        "keep = torch.rand(x.shape, generator=generator, device=x.device) > rate": (
            "it differs only for a draw that equals the rate exactly"
        ),
        "generator = torch.Generator(x.device).manual_seed((seed * ranks - rank))": (
            "every pair of seed and rank still has a number of its own"
        ),
    },
}
