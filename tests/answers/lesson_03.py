from tests.answers import right, wrong

WIDEN = "master.grad += param.grad.float() / scale"
FINITE = (
    "    if not all(master.grad.isfinite().all() for master in masters):\n        return False\n"
)
REDUCE = "    for master in masters:\n        dist.all_reduce"
REFRESH = "param.detach().copy_(master.detach())"

ANSWERS = [
    wrong(
        "step_memory", "one moment", says="two moments", edit=("16 * parameters", "12 * parameters")
    ),
    wrong(
        "step_memory",
        "counts the tied head again",
        says="count it once",
        edit=("(config.vocab + ", "(2 * config.vocab + "),
    ),
    wrong(
        "step_memory",
        "forgets the loss",
        says="per vocabulary entry",
        edit=("2 * h + config.vocab", "2 * h"),
    ),
    wrong("step_memory", "counts numbers", says="4 bytes", edit=("4 * batch", "batch")),
    right(
        "step_memory",
        "leaves out the biases",
        source="""
        def step_memory(c, batch, seq):
            weights = 4.0 * c.width * (12 * c.layers * c.width + c.vocab + c.positions)
            return [4 * weights, 4.0 * batch * seq * ((16 * c.layers + 2) * c.width + c.vocab)]
        """,
    ),
    wrong(
        "Recompute",
        "a new dropout mask",
        says="another mask",
        edit=("torch.set_rng_state(ctx.random)", "pass"),
    ),
    wrong(
        "Recompute",
        "rewinds the generator for good",
        says="repeats an earlier",
        edit=("torch.random.fork_rng(devices=[]), ", ""),
    ),
    wrong(
        "Recompute",
        "no gradient for the parameters",
        says="add the parameters' gradients",
        edit=("y.backward(grad)", "y.backward(grad, inputs=[x])"),
    ),
    wrong(
        "Recompute",
        "keeps the graph",
        says="keep a graph",
        source="""
        class Recompute(torch.autograd.Function):
            @staticmethod
            def forward(ctx, module, x):
                ctx.x = x.detach().requires_grad_()
                with torch.enable_grad():
                    ctx.y = module(ctx.x)
                return ctx.y.detach()

            @staticmethod
            def backward(ctx, grad):
                ctx.y.backward(grad)
                return None, ctx.x.grad
        """,
    ),
    wrong(
        "Recompute",
        "calls torch's",
        says="does this exercise's work",
        source="""
        class Recompute:
            @staticmethod
            def apply(module, x):
                return checkpoint(module, x, use_reentrant=False)
        """,
    ),
    right(
        "Recompute",
        "draws a seed",
        source="""
        class Recompute(torch.autograd.Function):
            @staticmethod
            def run(module, x, seed):
                with torch.random.fork_rng(devices=[]):
                    torch.manual_seed(seed)
                    return module(x)

            @staticmethod
            def forward(ctx, module, x):
                ctx.saved = module, x.detach(), int(torch.randint(2**31, ()))
                return Recompute.run(*ctx.saved)

            @staticmethod
            def backward(ctx, grad):
                x = ctx.saved[1].requires_grad_()
                with torch.enable_grad():
                    (Recompute.run(*ctx.saved) * grad).sum().backward()
                return None, x.grad
        """,
    ),
    wrong(
        "plan_segments",
        "forgets the kept inputs",
        says="inputs count too",
        edit=("(budget - len(lengths))", "budget"),
    ),
    wrong(
        "plan_segments",
        "shortens the last segment",
        says="as long as it can be",
        edit=("lengths[0] -=", "lengths[-1] -="),
    ),
    wrong(
        "plan_segments",
        "equal segments only",
        says="different lengths",
        source="""
        def plan_segments(blocks, cost, budget):
            for count in range(1, blocks + 1):
                plan = [(blocks + i) // count for i in range(count)]
                if count - 1 + cost * plan[-1] <= budget:
                    return plan
        """,
    ),
    right(
        "plan_segments",
        "tries the longest last segment first",
        source="""
        def plan_segments(blocks, cost, budget):
            for last in range(blocks, 0, -1):
                plan, left = [], blocks - last
                while left and budget - len(plan) >= cost:
                    plan.append(min(left, (budget - len(plan)) // cost))
                    left -= plan[-1]
                if not left and len(plan) + cost * last <= budget:
                    return [*plan, last]
        """,
    ),
    wrong(
        "round_float",
        "cuts the bits off",
        says="nearest multiple",
        edit=("torch.round(", "torch.trunc("),
    ),
    wrong(
        "round_float",
        "rounds ties up",
        says="even multiple",
        edit=("torch.round(x / gap)", "torch.floor(x / gap + 0.5)"),
    ),
    wrong("round_float", "no subnormals", says="stops shrinking", edit=("min=lowest", "min=-1000")),
    wrong("round_float", "no limit", says="Beyond", edit=(".clamp(-largest, largest)", "")),
    right(
        "round_float",
        "adds and subtracts a large number",
        source="""
        def round_float(x, exponent, mantissa, largest):
            size = x.abs().clamp(max=largest)
            e = (size.frexp().exponent - 1).clamp(min=2 - 2 ** (exponent - 1))
            large = torch.exp2(e.double() + 52 - mantissa)
            return (size + large - large) * x.sign()
        """,
    ),
    wrong("mixed_step", "never unscales", says="divided by the scale", edit=(" / scale", "")),
    wrong(
        "mixed_step",
        "unscales in 16 bits",
        says="by the scale in fp32",
        edit=("param.grad.float() / scale", "(param.grad / scale).float()"),
    ),
    wrong(
        "mixed_step",
        "accumulates in bf16",
        says="summed in 16 bits",
        edit=(
            WIDEN,
            "master.grad = (master.grad.to(param.dtype) + param.grad / min(scale, 1)).float() if scale == 1 else master.grad + param.grad.float() / scale",
        ),
    ),
    wrong(
        "mixed_step",
        "the masters keep no extra bits",
        says="round the master",
        edit=(
            "    optimizer.step()\n",
            "    for param, master in zip(params, masters):\n        if param.dtype == torch.bfloat16:\n            master.data.copy_(param)\n    optimizer.step()\n",
        ),
    ),
    wrong(
        "mixed_step",
        "each rank decides alone",
        says="one overflows",
        edit=[(FINITE, ""), (REDUCE, FINITE + REDUCE)],
    ),
    wrong(
        "mixed_step", "never refreshes the model", says="Copy its master", edit=(REFRESH, "pass")
    ),
    right(
        "mixed_step",
        "one flat sum and a flag",
        source="""
        def mixed_step(params, masters, optimizer, losses, scale):
            flat = 0
            for loss in losses:
                flat += torch.cat([g.flatten().float() for g in torch.autograd.grad(scale * loss, params)])
            bad = (~flat.isfinite()).sum()
            dist.all_reduce(bad)
            if bad:
                return False
            dist.all_reduce(flat, dist.ReduceOp.AVG)
            for master, grad in zip(masters, flat.split([m.numel() for m in masters])):
                master.grad = grad.view_as(master) / scale
            optimizer.step()
            for param, master in zip(params, masters):
                param.data = master.detach().to(param.dtype)
            return True
        """,
    ),
    wrong(
        "step_memory",
        "a cold reader's: seq for positions",
        says="both embeddings",
        source="""
        def step_memory(config, batch, seq):
            h = config.width
            n = config.layers * 12 * h * h + (config.vocab + seq) * h
            return 16 * n, 4 * batch * seq * (16 * h * config.layers + 2 * h + config.vocab)
        """,
    ),
    wrong(
        "Recompute",
        "a cold reader's: overwrites the gradients",
        says="used twice",
        source="""
        class Recompute(torch.autograd.Function):
            @staticmethod
            def forward(ctx, module, x):
                ctx.module, ctx.state = module, torch.get_rng_state()
                ctx.save_for_backward(x)
                return module(x)

            @staticmethod
            def backward(ctx, grad):
                x = ctx.saved_tensors[0].detach().requires_grad_()
                params = list(ctx.module.parameters())
                with torch.random.fork_rng(devices=[]), torch.enable_grad():
                    torch.set_rng_state(ctx.state)
                    y = ctx.module(x)
                first, *rest = torch.autograd.grad(y, [x, *params], grad)
                for param, g in zip(params, rest):
                    param.grad = g
                return None, first
        """,
    ),
    wrong(
        "plan_segments",
        "a cold reader's: sorts a greedy plan",
        says="peaks at",
        source="""
        def plan_segments(blocks, cost, budget):
            plan = []
            while sum(plan) < blocks:
                plan.append(min((budget - len(plan)) // cost, blocks - sum(plan)))
                if plan[-1] < 1:
                    return None
            return sorted(plan)
        """,
    ),
    right(
        "mixed_step",
        "a cold reader's: sums of its own",
        source="""
        def mixed_step(params, masters, optimizer, losses, scale):
            sums = [torch.zeros_like(m) for m in masters]
            for loss in losses:
                (loss * scale).backward()
                for p, s in zip(params, sums):
                    s += p.grad.float()
                    p.grad = None
            for s in sums:
                dist.all_reduce(s)
            if not all(s.isfinite().all() for s in sums):
                return False
            for m, s in zip(masters, sums):
                m.grad = s / scale / dist.get_world_size()
            optimizer.step()
            optimizer.zero_grad()
            with torch.no_grad():
                for p, m in zip(params, masters):
                    p.copy_(m)
            return True
        """,
    ),
    wrong(
        "mixed_step",
        "a cold reader's: looks only for infinity",
        says="is it finite",
        edit=("not all(master.grad.isfinite().all()", "any(master.grad.isinf().any()"),
    ),
    wrong(
        "step_memory",
        "15h a block",
        says="layer by layer",
        without="last norm|vocabulary",
        edit=("* 16 * h", "* 15 * h"),
    ),
    wrong(
        "step_memory",
        "forgets the last norm and the output layer",
        says="save their inputs",
        without="vocabulary",
        edit=("+ 2 * h + config.vocab", "+ config.vocab"),
    ),
    wrong(
        "Recompute",
        "switches dropout off for the second forward",
        says="with dropout",
        without="another mask",
        edit=("y = ctx.module(x)", "y = ctx.module.eval()(x)\n            ctx.module.train()"),
    ),
    wrong(
        "Recompute",
        "one seed for every call",
        says="Two calls in a row",
        without="must go back",
        edit=("ctx.module, ctx.random =", "torch.manual_seed(0)\n        ctx.module, ctx.random ="),
    ),
    wrong(
        "plan_segments",
        "keeps one unit spare",
        says="a plan exists",
        without="different lengths",
        edit=("(budget - len(lengths))", "(budget - 1 - len(lengths))"),
    ),
    wrong(
        "plan_segments",
        "one segment, whatever the budget",
        says="peaks at",
        without="inputs count too",
        edit=("lengths = []", "lengths = [blocks]"),
    ),
    wrong(
        "mixed_step",
        "all-reduces in 16 bits",
        says="over ranks must both",
        without="microbatches summed",
        edit=(
            "dist.all_reduce(master.grad)",
            "dist.all_reduce(low := (master.grad * scale).to(params[0].dtype))\n        master.grad = low.float() / scale",
        ),
    ),
    wrong(
        "mixed_step",
        "keeps the gradients of a skipped step",
        says="left from the first",
        without="stop every rank",
        edit=[
            (
                "master.grad = torch.zeros_like(master)",
                "master.grad = torch.zeros_like(master) if master.grad is None else master.grad",
            ),
            ("optimizer.step()", "optimizer.step()\n    optimizer.zero_grad()"),
        ],
    ),
]

SMALL_TERM = "it changes only biases and norms, by less than the 2% that the contract allows"
EQUIVALENT = {
    "step_memory": dict.fromkeys(
        [
            "parameters = (blocks + (config.vocab + config.positions) * h - 2 * h)",
            "parameters = blocks + (config.vocab + config.positions) * h + (2 + h)",
            "parameters = blocks + (config.vocab + config.positions) * h + 3 * h",
            "blocks = config.layers * (12 * h * h + 14 * h)",
            "blocks = config.layers * (12 * h * h + (13 + h))",
        ],
        SMALL_TERM,
    )
}
