from tests.answers import right, wrong

PRODUCT = "dy.flatten(0, -2).T @ x.detach().flatten(0, -2)"
DELIVER = f"weight.backward({PRODUCT})"
FULL = "i + warmup + 1 - done >= ranks"
ACCEPT = "took <= current[0] * (1 + rng.expovariate(200))"

ANSWERS = [
    wrong(
        "schedule_score",
        "looks only at rank 0's memory",
        says="every rank's peak_in_flight",
        edit=("max(result.peak_in_flight)", "result.peak_in_flight[0]"),
    ),
    wrong(
        "SplitLinear",
        "I computes the weight's gradient",
        says="defer only the addition",
        edit=[
            (DELIVER, "weight.backward(ready)"),
            ("ctx.later.append", f"ready = {PRODUCT}\n        ctx.later.append"),
        ],
    ),
    wrong(
        "SplitLinear",
        "W counted twice",
        says="counted twice",
        edit=("dy @ weight, None, None", f"dy @ weight, {PRODUCT}, None"),
    ),
    wrong(
        "SplitLinear",
        "W overwrites",
        says="must add its own",
        edit=(DELIVER, f"weight.grad = None\n            {DELIVER}"),
    ),
    wrong(
        "SplitLinear",
        "W skips the hooks",
        says="data parallelism would not",
        edit=(DELIVER, f"weight.grad = {PRODUCT} + (0 if weight.grad is None else weight.grad)"),
    ),
    right(
        "SplitLinear",
        "differentiates the forward again",
        edit=(DELIVER, "(x.detach() @ weight.T).backward(dy)"),
    ),
    wrong("zb1p_row", "W straight after I", says="defer their W", edit=(FULL, "True")),
    wrong(
        "zb1p_row",
        "every W at the end",
        says="fills no gap",
        edit=(f"not steady or {FULL}", "False"),
    ),
    wrong(
        "zb1p_row",
        "breaks with few microbatches",
        says="longer than there are microbatches",
        edit=("min(ranks - rank - 1, microbatches)", "ranks - rank - 1"),
    ),
    right(
        "zb1p_row",
        "puts each W off by the rank",
        source="""
        def zb1p_row(rank, ranks, microbatches):
            lags = {"F": 0, "I": ranks - rank - 1, "W": ranks - 1}
            turns = [(t - lag, kind) for t in range(microbatches + ranks) for kind, lag in lags.items()]
            return [f"{rank}{kind}{i}" for i, kind in turns if 0 <= i < microbatches]
        """,
    ),
    wrong(
        "dualpipe_phases",
        "no I in phase 6",
        says="W with no I",
        edit=('word.replace("B", "I")', "word"),
    ),
    wrong(
        "dualpipe_phases",
        "no pairs",
        says="paired in phases 4 and 5",
        edit=[('["Fn;Bf", "Ff;Bn"]', '["Fn", "Bf", "Ff", "Bn"]'), ("gap == 0", "False")],
    ),
    wrong(
        "dualpipe_phases",
        "a short steady state",
        says="n forward and n backward passes",
        edit=("2 * h + d + 1", "2 * h + d"),
    ),
    right(
        "dualpipe_phases",
        "reads the table as text",
        source="""
        def dualpipe_phases(d, h, n):
            gap, near = h - d - 1, d + 1
            steady = "Fn;Bf Ff;Bn " * (n - 2 * h + near)
            ending = ["BI"[i >= near] + "fn"[i % 2] + " " for i in range(2 * near)]
            text = "Fn Fn " * gap + "Fn Ff " * near + "If W Ff " * gap + steady.replace(";", " ", gap == 0)
            return (text + "Bf Ff;Bn " * gap + "".join(ending) + "W In " * gap + "W " * near).split()
        """,
    ),
    wrong(
        "uneven_schedule",
        "returns ZB-1P",
        says="neither the costs",
        edit=("range(2000)", "range(0)"),
    ),
    wrong(
        "uneven_schedule",
        "never accepts a tie",
        says="neither the costs|over the optimum",
        edit=(ACCEPT, "took < current[0]"),
    ),
    wrong(
        "uneven_schedule",
        "ignores the memory",
        says="over the limit",
        source="""
        def uneven_schedule(costs, ranks, microbatches, limit):
            return [[f"{r}{k}{i}" for k in "FIW" for i in range(microbatches)] for r in range(ranks)]
        """,
    ),
    wrong(
        "uneven_schedule",
        "calls the search",
        says="does this exercise's work",
        source="""
        def uneven_schedule(costs, ranks, microbatches, limit):
            return search(ranks, microbatches, costs, limit).schedule.order
        """,
    ),
    right("uneven_schedule", "accepts ties and no losses", edit=(ACCEPT, "took <= current[0]")),
    right(
        "SplitLinear",
        "a cold reader's answer",
        source="""
        class SplitLinear(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x, weight, later):
                ctx.save_for_backward(x, weight)
                ctx.later = later
                return x @ weight.T
            @staticmethod
            def backward(ctx, dy):
                x, weight = ctx.saved_tensors
                ctx.later.append(lambda: weight.backward(torch.einsum("...o,...i->oi", dy, x.detach())))
                return dy @ weight, None, None
        """,
    ),
    wrong(
        "SplitLinear",
        "a cold reader's shortcut: assumes three dimensions",
        says="shape \\(\\d, 4\\)",
        edit=("flatten(0, -2)", "flatten(0, 1)"),
    ),
    right(
        "zb1p_row",
        "a cold reader's answer",
        source="""
        def zb1p_row(rank, ranks, microbatches):
            m, warm = microbatches, min(ranks - rank - 1, microbatches)
            row, w = [f"{rank}F{i}" for i in range(warm)], 0
            for i in range(m):
                f = i + warm
                row += [f"{rank}F{f}"] * (f < m) + [f"{rank}I{i}"]
                if f >= m or f + 1 - w == ranks:
                    row.append(f"{rank}W{w}")
                    w += 1
            return row + [f"{rank}W{i}" for i in range(w, m)]
        """,
    ),
    wrong(
        "zb1p_row",
        "a cold reader's shortcut: no W in the cool-down",
        says="In the cool-down",
        edit=("not steady or", "steady and"),
    ),
    right(
        "dualpipe_phases",
        "a cold reader's answer",
        source="""
        def dualpipe_phases(d, h, n):
            k = h - d - 1
            four = ["Fn;Bf", "Ff;Bn"] * (n - 2 * h + d + 1)
            if k == 0:
                four[:1] = ["Fn", "Bf"]
            six = [("B" if j <= d else "I") + "fn"[j % 2] for j in range(2 * d + 2)]
            return ["Fn"] * 2 * k + ["Fn", "Ff"] * (d + 1) + ["If", "W", "Ff"] * k + four + ["Bf", "Ff;Bn"] * k + six + ["W", "In"] * k + ["W"] * (d + 1)
        """,
    ),
    wrong(
        "dualpipe_phases",
        "a cold reader's shortcut: keeps the middle's first pair",
        says="very first pair",
        edit=("gap == 0", "False"),
    ),
    right(
        "uneven_schedule",
        "a cold reader's answer",
        source="""
        def uneven_schedule(costs, ranks, microbatches, limit):
            rng = random.Random(0)
            def rows(kinds):
                return [[f"{r}{k}{row[:j].count(k)}" for j, k in enumerate(row)] for r, row in enumerate(kinds)]
            def cost(kinds):
                try:
                    result = simulate(Schedule.parse(rows(kinds)), costs)
                except ScheduleError:
                    return math.inf
                return result.makespan if max(result.peak_in_flight) <= limit else math.inf
            now = best = [[a[1] for a in zb1p_row(r, ranks, microbatches)] for r in range(ranks)]
            t = least = cost(now)
            for _ in range(2000):
                new = [list(row) for row in now]
                row = rng.choice(new)
                i = rng.randrange(len(row))
                row.insert(max(0, i + rng.choice([-3, -2, -1, 1, 2, 3])), row.pop(i))
                u = cost(new)
                if u <= t or (u <= t * 1.02 and rng.random() < 0.05):
                    now, t = new, u
                    if t < least:
                        best, least = now, t
            return rows(best)
        """,
    ),
    wrong(
        "uneven_schedule",
        "a cold reader's shortcut: the better of two formulas",
        says="over the optimum|, ZB-1P \\d",
        source="""
        def uneven_schedule(costs, ranks, microbatches, limit):
            def row(r, warm):
                out, w = [f"{r}F{i}" for i in range(warm)], 0
                for i in range(microbatches):
                    f = i + warm
                    out += [f"{r}F{f}"] * (f < microbatches) + [f"{r}I{i}"]
                    if f >= microbatches or f + 1 - w == limit:
                        out.append(f"{r}W{w}")
                        w += 1
                return out + [f"{r}W{i}" for i in range(w, microbatches)]
            options = [[row(r, min(k * (ranks - r - 1), limit - 1)) for r in range(ranks)] for k in (1, 2)]
            return min(options, key=lambda rows: simulate(Schedule.parse(rows), costs).makespan)
        """,
    ),
    wrong(
        "zb1p_row",
        "has no warm-up",
        says="the step takes",
        without="defer|cool-down|until the end",
        source="""
        def zb1p_row(rank, ranks, microbatches):
            lags = {"F": 0, "I": 0, "W": ranks - 1}
            turns = [(t - lag, kind) for t in range(microbatches + ranks) for kind, lag in lags.items()]
            return [f"{rank}{kind}{i}" for i, kind in turns if 0 <= i < microbatches]
        """,
    ),
    wrong(
        "SplitLinear",
        "I multiplies three times",
        says="I did",
        without="defer only",
        edit=("return dy @ weight,", "return dy @ weight + dy @ weight - dy @ weight,"),
    ),
]

EQUIVALENT = {
    "zb1p_row": {
        "if not steady or (i + warmup + 1 + done) >= ranks:": "done is 0 until the rank is full, and from then on both hold at every turn"
    }
}

# Any method will do, and the check simulates the rows that come back.
MOVE = "row.insert(max(0, at + rng.choice({})), row.pop(at))"
REACHES = [
    [-3, -2, -1, 2, 2, 3],
    [-3, -2, -1, 1, 3, 3],
    [-3, -2, -1, 1, 2, 4],
    [-4, -2, -1, 1, 2, 3],
    [-3, -3, -1, 1, 2, 3],
    [-3, -2, -2, 1, 2, 3],
]
EQUIVALENT["uneven_schedule"] = dict.fromkeys(
    [
        "rng = random.Random(1)",
        "for _ in range(2001):",
        "if took < current[0] * (1 + rng.expovariate(200)):",
        "if took <= (current[0] + (1 + rng.expovariate(200))):",
        "if took <= current[0] * (1 + rng.expovariate(201)):",
        "row.insert(max(1, at + rng.choice([-3, -2, -1, 1, 2, 3])), row.pop(at))",
        "row.insert(max(0, (at - rng.choice([-3, -2, -1, 1, 2, 3]))), row.pop(at))",
        *map(MOVE.format, REACHES),
    ],
    "another random search, whose rows are valid and within 2% of the optimum too",
)
