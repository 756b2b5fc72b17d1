from tests.answers import right, wrong

REAL = "(targets != IGNORE).sum()"
EVERY_CUT = """
def best_partition(costs, stages):
    from itertools import combinations

    def spans(cuts):
        return list(pairwise([0, *cuts, len(costs)]))

    def dearest(cuts):
        return max(sum(costs[a:b]) for a, b in spans(cuts))

    return [b - a for a, b in spans(min(combinations(range(1, len(costs)), stages - 1), key=dearest))]
"""
SWAP = """
def sum_tied_gradient(weight):
    rank, last = dist.get_rank(), dist.get_world_size() - 1
    if weight is not None and last > 0:
        other, peer = torch.empty_like(weight), last - rank
        {exchange}
        weight.grad = {result}
"""
BATCH = (
    "calls = [dist.P2POp(dist.isend, weight.grad, peer), dist.P2POp(dist.irecv, other, peer)]; "
    "[handle.wait() for handle in dist.batch_isend_irecv(calls)]"
)

ANSWERS = [
    wrong(
        "backward_through_stage",
        "ignores dy",
        says="starts from ones",
        edit=(".backward(dy)", ".sum().backward()"),
    ),
    wrong("relay_step", "never divides", says="sum over tokens", edit=(f" / {REAL}", "")),
    wrong(
        "relay_step", "counts padding", says="counts the padding", edit=(REAL, "targets.numel()")
    ),
    wrong(
        "relay_step",
        "ignores the gradient that it received",
        says="next stage's input",
        edit=("y.backward(grad)", "y.sum().backward()"),
    ),
    wrong(
        "relay_step",
        "wipes earlier gradients",
        says="never zero",
        edit=("y = stage(x)", "stage.zero_grad()\n    y = stage(x)"),
    ),
    wrong(
        "relay_step",
        "sends a gradient in place of the activation's",
        says="next stage's input",
        edit=("dist.send(x.grad, rank - 1)", "dist.send(x.detach(), rank - 1)"),
    ),
    right(
        "relay_step",
        "backpropagates a dot product, and returns a float",
        edit=[
            ("y.backward(grad)", "(y * grad).sum().backward()"),
            ("return loss", "return loss if loss is None else loss.item()"),
        ],
    ),
    wrong(
        "best_partition",
        "equal counts",
        says="Equal counts",
        source="""
        def best_partition(costs, stages):
            each, extra = divmod(len(costs), stages)
            return [each + (stage < extra) for stage in range(stages)]
        """,
    ),
    wrong("best_partition", "tries every cut", says="ways to split", source=EVERY_CUT),
    wrong(
        "best_partition",
        "returns the cuts",
        says="adds up to",
        edit=("[*balance, n - j]", "[*balance, n]"),
    ),
    wrong(
        "best_partition",
        "calls the package",
        says="does this exercise's work",
        source="""
        def best_partition(costs, stages):
            from shardlab.parallel.partition import best_balance
            return best_balance(costs, stages)
        """,
    ),
    right(
        "best_partition",
        "bisects on the dearest stage",
        source="""
        def best_partition(costs, stages):
            def fill(limit):
                balance, total = [0], 0
                for i, cost in enumerate(costs):
                    if balance[-1] and (total + cost > limit or len(costs) - i <= stages - len(balance)):
                        balance, total = [*balance, 0], 0
                    balance[-1], total = balance[-1] + 1, total + cost
                return balance

            low, high = max(costs), sum(costs)
            while low < high:
                middle = (low + high) // 2
                low, high = (low, middle) if len(fill(middle)) <= stages else (middle + 1, high)
            return fill(low)
        """,
    ),
    wrong(
        "partition_within",
        "ignores the limit",
        says="over the limit",
        edit=("<= limit", "< math.inf"),
    ),
    wrong(
        "partition_within",
        "refuses a full stage",
        says="exactly at the limit",
        edit=("<= limit", "< limit"),
    ),
    wrong(
        "partition_within",
        "balances the sizes",
        says="Compare the others by time",
        edit=("return sum(times[", "return sum(sizes["),
    ),
    wrong(
        "partition_within",
        "never gives up",
        says="nothing fits",
        edit=("balance if slowest < math.inf else None", "balance"),
    ),
    right(
        "partition_within",
        "tries every cut",
        source="""
        def partition_within(times, sizes, stages, limit):
            from itertools import combinations

            options = []
            for cuts in combinations(range(1, len(times)), stages - 1):
                spans = list(pairwise([0, *cuts, len(times)]))
                if all(sum(sizes[a:b]) <= limit for a, b in spans):
                    options.append((max(sum(times[a:b]) for a, b in spans), [b - a for a, b in spans]))
            return min(options)[1] if options else None
        """,
    ),
    wrong(
        "sum_tied_gradient",
        "averages",
        says="the mean",
        source=SWAP.format(exchange=BATCH, result="(weight.grad + other) / 2"),
    ),
    wrong(
        "sum_tied_gradient",
        "copies one end's",
        says="only one copy's gradient",
        edit=("weight.grad += other", "weight.grad.copy_(other)"),
    ),
    wrong(
        "sum_tied_gradient",
        "both send first",
        says="Deadlock",
        source=SWAP.format(
            exchange="dist.send(weight.grad, peer); dist.recv(other, peer)",
            result="weight.grad + other",
        ),
    ),
    wrong(
        "sum_tied_gradient",
        "crosses two unbatched calls",
        says="NCCL",
        source=SWAP.format(
            exchange="[h.wait() for h in [dist.isend(weight.grad, peer), dist.irecv(other, peer)]]",
            result="weight.grad + other",
        ),
    ),
    right(
        "sum_tied_gradient",
        "swaps in one batch",
        source=SWAP.format(exchange=BATCH, result="weight.grad + other"),
    ),
    right(
        "relay_step",
        "a cold reader's answer",
        source="""
        def relay_step(stage, tokens, targets, width):
            r, p = dist.get_rank(), dist.get_world_size()
            x = tokens
            if r:
                x = torch.empty(*tokens.shape, width, device=tokens.device)
                dist.recv(x, r - 1)
                x.requires_grad_()
            y, loss = stage(x), None
            if r == p - 1:
                loss = token_loss(y, targets) / (targets != IGNORE).sum()
                loss.backward()
            else:
                dist.send(y.detach(), r + 1)
                g = torch.empty_like(y)
                dist.recv(g, r + 1)
                y.backward(g)
            if r:
                dist.send(x.grad, r - 1)
            return loss
        """,
    ),
    right(
        "best_partition",
        "a cold reader's answer",
        source="""
        def best_partition(costs, stages):
            @cache
            def best(n, k):
                if k == 1:
                    return sum(costs[:n]), [n]
                return min((max(best(j, k - 1)[0], sum(costs[j:n])), best(j, k - 1)[1] + [n - j]) for j in range(k - 1, n))
            return best(len(costs), stages)[1]
        """,
    ),
    wrong(
        "best_partition",
        "a cold reader's shortcut: evens out the squares",
        says="aiming at the mean",
        edit=[
            ("return sum(costs[:n]), [n]", "return sum(costs[:n]) ** 2, [n]"),
            ("max(dearest, sum(costs[j:n]))", "dearest + sum(costs[j:n]) ** 2"),
        ],
    ),
    right(
        "partition_within",
        "a cold reader's answer",
        source="""
        def partition_within(times, sizes, stages, limit):
            def cost(a, b):
                return sum(times[a:b]) if sum(sizes[a:b]) <= limit else math.inf
            @cache
            def best(n, k):
                if k == 1:
                    return cost(0, n), [n]
                return min((max(best(j, k - 1)[0], cost(j, n)), best(j, k - 1)[1] + [n - j]) for j in range(k - 1, n))
            slowest, balance = best(len(times), stages)
            return balance if slowest < math.inf else None
        """,
    ),
    wrong(
        "partition_within",
        "a cold reader's shortcut: cuts by time, or else by size",
        says="Compare the others by time|returned None, but",
        source="""
        def partition_within(times, sizes, stages, limit):
            for costs in times, sizes:
                balance = best_partition(costs, stages)
                if all(sum(sizes[a:b]) <= limit for a, b in pairwise([0, *accumulate(balance)])):
                    return balance
        """,
    ),
    right(
        "sum_tied_gradient",
        "a cold reader's answer",
        source="""
        def sum_tied_gradient(weight):
            r, p = dist.get_rank(), dist.get_world_size()
            if weight is None or p == 1:
                return
            other = torch.empty_like(weight.grad)
            ops = [dist.P2POp(dist.isend, weight.grad, p - 1 - r), dist.P2POp(dist.irecv, other, p - 1 - r)]
            for work in dist.batch_isend_irecv(ops):
                work.wait()
            weight.grad = weight.grad + other
        """,
    ),
    wrong(
        "sum_tied_gradient",
        "a cold reader's shortcut: never waits for its send",
        says="dropped the handle",
        edit=("dist.send(weight.grad, 0)", "dist.isend(weight.grad, 0)"),
    ),
    wrong(
        "best_partition",
        "takes the worst option",
        says="a partition exists",
        without="Equal counts|aiming at the mean",
        edit=("min(options)", "max(options)"),
    ),
    wrong(
        "partition_within",
        "gives up unless the fastest cut fits",
        says="returned None, but",
        without="exactly at the limit",
        source="""
        def partition_within(times, sizes, stages, limit):
            balance = best_partition(times, stages)
            if all(sum(sizes[a:b]) <= limit for a, b in pairwise([0, *accumulate(balance)])):
                return balance
        """,
    ),
    wrong(
        "sum_tied_gradient",
        "adds the sum that comes back",
        says="counts twice",
        edit=(
            "dist.recv(weight.grad, last)",
            "dist.recv(total := torch.empty_like(weight), last)\n        weight.grad += total",
        ),
    ),
    wrong(
        "sum_tied_gradient",
        "adds the weights",
        says="gradient at",
        without="counts twice",
        edit=("dist.send(weight.grad, last)", "dist.send(weight.detach(), last)"),
    ),
]
