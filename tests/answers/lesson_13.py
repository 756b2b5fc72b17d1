from tests.answers import right, wrong

DIVIDE = "param.grad /= dist.get_world_size()"
SORTED = "sorted(range(len(loads)), key=lambda expert: -loads[expert])"
# Two ways to write `exchange` by handing its work to torch.
TORCHS = {
    "nn.functional": """
    def exchange(rows, send, receive, group=None):
        from torch.distributed.nn.functional import all_to_all_single

        arrived = rows.new_empty(sum(receive), rows.size(1))
        return all_to_all_single(arrived, rows.contiguous(), receive, send, group or dist.group.WORLD)
    """,
    "functional collectives": """
    def exchange(rows, send, receive, group=None):
        from torch.distributed._functional_collectives import all_to_all_single_autograd

        return all_to_all_single_autograd(rows.contiguous(), receive, send, group or dist.group.WORLD)
    """,
}

CALLS_ITSELF = """
def exchange(rows, send, receive, group=None):
    class Move(torch.autograd.Function):
        @staticmethod
        def forward(ctx, rows):
            out = rows.new_empty(sum(receive), rows.size(1))
            dist.all_to_all_single(out, rows.contiguous(), receive, send, group=group)
            return out

        @staticmethod
        def backward(ctx, grad):
            return exchange(grad, receive, send, group)

    return Move.apply(rows)
"""
ANSWERS = [
    wrong(
        "route",
        "rescaled gates",
        says="add up to 1",
        edit=("return gates,", "return gates / gates.sum(-1, keepdim=True),"),
    ),
    wrong(
        "route",
        "no router gradient",
        says="cannot learn",
        edit=("probabilities.topk", "probabilities.detach().topk"),
    ),
    wrong(
        "route", "load by tokens", says="top_k times too large", edit=("chosen.numel()", "len(x)")
    ),
    right(
        "route",
        "by sorting",
        source="""
        def route(x, weight, top_k):
            p = (x @ weight.T).softmax(1)
            chosen = p.argsort(1, descending=True)[:, :top_k]
            load = F.one_hot(chosen, len(weight)).to(p).mean((0, 1))
            return p.gather(1, chosen), chosen, len(weight) * load @ p.mean(0)
        """,
    ),
    wrong(
        "exchange",
        "cuts autograd",
        says="no gradient reached",
        edit=("Exchange.apply(rows)", "move(rows.detach(), send, receive)"),
    ),
    wrong(
        "exchange",
        "an empty rank skips backward",
        says="all_to_all",
        edit=(
            "return move(grad, receive, send)",
            "return move(grad, receive, send) if sum(send) else grad[:0]",
        ),
    ),
    wrong(
        "exchange", "sends a strided tensor", says="contiguous", edit=("rows.contiguous()", "rows")
    ),
    wrong(
        "exchange",
        "averages the gradient",
        says="goes back to where",
        edit=("move(grad, receive, send)", "move(grad, receive, send) / len(send)"),
    ),
    right(
        "exchange",
        "by indexing round the exchange",
        edit=("Exchange.apply(rows)", "Exchange.apply(rows[torch.arange(len(rows))])"),
    ),
    wrong(
        "expert_layer",
        "tokens return in the wrong order",
        says="order of the rows",
        edit=("rows[order.argsort()]", "rows[order]"),
    ),
    wrong(
        "expert_layer",
        "rows not regrouped",
        says="grouped by sender",
        edit=("expert_of.argsort(stable=True)", "torch.arange(len(expert_of))"),
    ),
    wrong(
        "expert_layer",
        "no router gradient",
        says="no gradient reached `gates`",
        edit=("gates[..., None]", "gates.detach()[..., None]"),
    ),
    wrong(
        "expert_layer",
        "gathers the experts",
        says="Send only the counts",
        source="""
        def expert_layer(x, gates, chosen, up, down, group=None):
            each = [len(up)] * dist.get_world_size(group)
            up, down = (exchange(w.repeat(len(each), 1, 1), each, each, group) for w in (up, down))
            hidden = F.gelu(torch.einsum("nh,nkih->nki", x, up[chosen]), approximate="tanh")
            return torch.einsum("nk,nki,nkhi->nh", gates, hidden, down[chosen])
        """,
    ),
    right(
        "expert_layer",
        "each row carries its expert",
        source="""
        def expert_layer(x, gates, chosen, up, down, group=None):
            p, (experts, slots) = dist.get_world_size(group), chosen.flatten().sort()
            send = (experts // len(up)).bincount(minlength=p)
            receive = exchange(send, [1] * p, [1] * p, group).tolist()
            send, tokens = send.tolist(), slots // chosen.size(1)
            ids = exchange(experts % len(up), send, receive, group)
            rows = exchange(x[tokens], send, receive, group)
            hidden = F.gelu(torch.einsum("nh,nih->ni", rows, up[ids]), approximate="tanh")
            rows = exchange(torch.einsum("ni,nhi->nh", hidden, down[ids]), receive, send, group)
            return torch.zeros_like(x).index_add(0, tokens, rows * gates.flatten()[slots, None])
        """,
    ),
    wrong(
        "place_experts",
        "heavy experts together",
        says="busy experts are together",
        source=f"""
        def place_experts(loads, ranks):
            return torch.tensor({SORTED}).view(ranks, -1).tolist()
        """,
    ),
    wrong(
        "place_experts",
        "one greedy pass",
        says="would still help",
        without="busy experts",
        edit=("while swap_one():", "while False:"),
    ),
    wrong(
        "place_experts",
        "unequal numbers",
        says="the ranks hold",
        edit=(" if len(own) < len(loads) // ranks", ""),
    ),
    right(
        "place_experts",
        "by random swaps",
        source="""
        def place_experts(loads, ranks):
            import random

            rng = random.Random(0)
            placement = [list(range(rank, len(loads), ranks)) for rank in range(ranks)]
            totals = [sum(loads[e] for e in own) for own in placement]
            for _ in range(20_000):
                a, b = rng.randrange(ranks), rng.randrange(ranks)
                i, j = (rng.randrange(len(loads) // ranks) for _ in "ij")
                moved = loads[placement[a][i]] - loads[placement[b][j]]
                if 0 <= moved <= totals[a] - totals[b] + 10:
                    placement[a][i], placement[b][j] = placement[b][j], placement[a][i]
                    totals[a] -= moved
                    totals[b] += moved
            return placement
        """,
    ),
    wrong(
        "average_moe_gradients",
        "too large by the group's size",
        says="size of the EP group",
        edit=(DIVIDE, "param.grad /= dist.get_world_size(group)"),
    ),
    wrong(
        "average_moe_gradients",
        "mixes different experts",
        says="mixes different experts",
        edit=("(experts, replicas)", "(experts, None)"),
    ),
    wrong(
        "average_moe_gradients",
        "skips a missing gradient",
        says="one gradient None",
        edit=("param.grad = torch.zeros_like(param)", "continue"),
    ),
    right(
        "average_moe_gradients",
        "averages and then rescales",
        source="""
        def average_moe_gradients(shared, experts, replicas):
            for param in shared:
                dist.all_reduce(param.grad, dist.ReduceOp.AVG)
            for param in experts:
                grad = torch.zeros_like(param) if param.grad is None else param.grad
                dist.all_reduce(grad, dist.ReduceOp.AVG, group=replicas)
                param.grad = grad * replicas.size() / dist.get_world_size()
        """,
    ),
    right(
        "route",
        "a cold reader's one-hot counts",
        source="""
        def route(x, weight, top_k):
            probs = (x @ weight.T).softmax(-1)
            gates, chosen = probs.topk(top_k)
            share = F.one_hot(chosen, len(weight)).to(probs.dtype).mean((0, 1))
            return gates, chosen, len(weight) * share @ probs.mean(0)
        """,
    ),
    wrong(
        "route",
        "a cold reader's load of first choices only",
        says="share of the assignments",
        source="""
        def route(x, weight, top_k):
            probs = (x @ weight.T).softmax(-1)
            gates, chosen = probs.topk(top_k)
            share = chosen[:, 0].bincount(minlength=len(weight)) / len(x)
            return gates, chosen, len(weight) * (share * probs.mean(0)).sum()
        """,
    ),
    right(
        "exchange",
        "a cold reader's backward that calls itself",
        source=CALLS_ITSELF,
    ),
    wrong(
        "exchange",
        "a cold reader's float32 buffer",
        says="dtype",
        source=CALLS_ITSELF.replace("rows.new_empty", "torch.empty"),
    ),
    right(
        "expert_layer",
        "a cold reader's gathered counts",
        source="""
        def expert_layer(x, gates, chosen, up, down, group=None):
            p, rank, own = dist.get_world_size(group), dist.get_rank(group), len(up)
            order = chosen.flatten().argsort()
            counts = chosen.flatten().bincount(minlength=p * own)
            table = counts.new_empty(p * p * own)
            dist.all_gather_single(table, counts, group=group)
            arriving = table.view(p, p, own)[:, rank]
            send, receive = counts.view(p, own).sum(1).tolist(), arriving.sum(1).tolist()
            token = order // chosen.size(1)
            rows = exchange(x[token], send, receive, group)
            second = torch.arange(own).repeat(p).repeat_interleave(arriving.flatten()).argsort()
            rows = run_experts(rows[second], arriving.sum(0).tolist(), up, down)[second.argsort()]
            rows = exchange(rows, receive, send, group) * gates.flatten()[order, None]
            return torch.zeros_like(x).index_add(0, token, rows)
        """,
    ),
    wrong(
        "expert_layer",
        "a cold reader's two slots assumed",
        says="top 1",
        source="""
        def expert_layer(x, gates, chosen, up, down, group=None):
            p, own = dist.get_world_size(group), len(up)
            order = chosen.flatten().argsort()
            counts = chosen.flatten().bincount(minlength=p * own)
            arriving = torch.empty_like(counts)
            dist.all_to_all_single(arriving, counts, group=group)
            send, receive = (t.view(p, own).sum(1).tolist() for t in (counts, arriving))
            rows = exchange(x[order // 2], send, receive, group)
            second = torch.arange(own).repeat(p).repeat_interleave(arriving).argsort()
            rows = run_experts(rows[second], arriving.view(p, own).sum(0).tolist(), up, down)
            rows = (
                exchange(rows[second.argsort()], receive, send, group)
                * gates.flatten()[order, None]
            )
            return torch.zeros_like(x).index_add(0, order // 2, rows)
        """,
    ),
    right(
        "place_experts",
        "a cold reader's swaps between all pairs",
        source="""
        def place_experts(loads, ranks):
            from itertools import combinations, product

            held = [[] for _ in range(ranks)]

            def load(experts):
                return sum(loads[e] for e in experts)

            for e in sorted(range(len(loads)), key=lambda e: -loads[e]):
                min((h for h in held if len(h) < len(loads) // ranks), key=load).append(e)
            changed = True
            while changed:
                changed = False
                for a, b in combinations(held, 2):
                    for i, j in product(range(len(a)), repeat=2):
                        gap = load(a) - load(b)
                        if abs(gap - 2 * (loads[a[i]] - loads[b[j]])) < abs(gap):
                            a[i], b[j], changed = b[j], a[i], True
            return held
        """,
    ),
    wrong(
        "place_experts",
        "a cold reader's snake order",
        says="above the best",
        source="""
        def place_experts(loads, ranks):
            order = sorted(range(len(loads)), key=lambda e: -loads[e])
            return [
                order[r :: 2 * ranks] + order[2 * ranks - 1 - r :: 2 * ranks]
                for r in range(ranks)
            ]
        """,
    ),
    right(
        "average_moe_gradients",
        "a cold reader's division first",
        source="""
        def average_moe_gradients(shared, experts, replicas):
            for params, group in [(shared, None), (experts, replicas)]:
                for param in params:
                    grad = torch.zeros_like(param) if param.grad is None else param.grad
                    param.grad = grad / dist.get_world_size()
                    dist.all_reduce(param.grad, group=group)
        """,
    ),
    wrong(
        "average_moe_gradients",
        "a cold reader's four ranks assumed",
        says="number of losses",
        source="""
        def average_moe_gradients(shared, experts, replicas):
            for param in shared:
                dist.all_reduce(param.grad, op=dist.ReduceOp.AVG)
            for param in experts:
                if param.grad is None:
                    param.grad = torch.zeros_like(param)
                dist.all_reduce(param.grad, group=replicas)
                param.grad /= 4
        """,
    ),
    *(
        wrong("exchange", f"by torch's {name}", says="does this exercise's work", source=source)
        for name, source in TORCHS.items()
    ),
    *(
        right(
            "expert_layer",
            f"exchanges by torch's {name}",
            edit=("    p, own =", f"{source}p, own ="),
        )
        for name, source in TORCHS.items()
    ),
    wrong(
        "expert_layer",
        "averages the slots",
        says="the output at",
        without="order of the rows|sender",
        edit=("outputs).sum(1)", "outputs).mean(1)"),
    ),
    wrong(
        "expert_layer",
        "the second sort not undone",
        says="order of the rows",
        edit=("rows[regroup.argsort()]", "rows"),
    ),
    wrong(
        "average_moe_gradients",
        "experts not reduced",
        says="expert gradient",
        without="Divide|too large|mixes",
        edit=("dist.all_reduce(param.grad, group=group)", "group or dist.all_reduce(param.grad)"),
    ),
]

EQUIVALENT = {
    "expert_layer": {
        "order = chosen.flatten().argsort(stable=False)": "any order within an expert is undone",
        "regroup = expert_of.argsort(stable=False)": "any order within an expert is undone",
    },
    "place_experts": {
        "if 1 < loads[a] - loads[b] < gap:": (
            "it skips only swaps that move a single slot, and stays within 1% of the best"
        ),
    },
}
