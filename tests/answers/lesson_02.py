from tests.answers import right, wrong

SHARE = "return order[rank::ranks].tolist()"
EVERYTHING = "[*model.parameters(), *model.buffers()]"
DIVIDE = "param.grad /= dist.get_world_size(group)"
COUNT = "    dist.all_reduce(count, group=group)\n"
REDUCE = "    average_gradients(model, group)\n"

ANSWERS = [
    wrong(
        "epoch_shard",
        "the same shuffle each epoch",
        says="depend on the epoch",
        edit=("manual_seed(epoch)", "manual_seed(0)"),
    ),
    wrong(
        "epoch_shard",
        "each rank shuffles its own way",
        says="same way",
        edit=(", generator=generator", ""),
    ),
    wrong(
        "epoch_shard",
        "drops the remainder",
        says="remainder",
        edit=("order[rank::ranks]", "order[rank::ranks][: size // ranks]"),
    ),
    wrong(
        "epoch_shard",
        "shuffles within a fixed share",
        says="Shuffle first",
        edit=(SHARE, "return [i for i in order.tolist() if i % ranks == rank]"),
    ),
    right(
        "epoch_shard",
        "contiguous shares",
        source="""
        def epoch_shard(size, epoch, rank, ranks):
            import random
            order = random.Random(epoch).sample(range(size), size)
            return order[rank * size // ranks : (rank + 1) * size // ranks]
        """,
    ),
    wrong(
        "broadcast_model",
        "forgets the buffers",
        says="is a buffer",
        edit=(EVERYTHING, "model.parameters()"),
    ),
    wrong(
        "broadcast_model",
        "skips frozen parameters",
        says="is frozen",
        edit=("*model.parameters()", "*(p for p in model.parameters() if p.requires_grad)"),
    ),
    wrong(
        "broadcast_model",
        "takes rank 0 for the group's first",
        says=r"group \[1, 2\]",
        edit=("group_src=0", "src=0"),
    ),
    wrong(
        "broadcast_model",
        "broadcasts a copy",
        says="in place",
        edit=("tensor.detach()", "tensor.detach().clone()"),
    ),
    right(
        "broadcast_model",
        "from the first global rank",
        source="""
        def broadcast_model(model, group=None):
            first = dist.get_process_group_ranks(group)[0]
            for tensor in [*model.buffers(), *model.parameters()]:
                dist.broadcast(tensor.data, first, group)
        """,
    ),
    wrong(
        "average_gradients",
        "sums and never averages",
        says="That is the sum",
        edit=(DIVIDE, "pass"),
    ),
    wrong(
        "average_gradients",
        "divides by a fixed 2",
        says="wrong number",
        edit=(DIVIDE, "param.grad /= 2"),
    ),
    wrong(
        "average_gradients",
        "skips an unused parameter",
        says="unused and a frozen layer",
        edit=("if param.requires_grad:", "if param.grad is not None:"),
    ),
    wrong(
        "average_gradients",
        "gives frozen parameters a gradient",
        says="is frozen",
        edit=("if param.requires_grad:", "if True:"),
    ),
    right(
        "average_gradients",
        "one flat message",
        source="""
        def average_gradients(model, group=None):
            params = [p for p in model.parameters() if p.requires_grad]
            flat = torch.cat([(p.detach() * 0 if p.grad is None else p.grad).flatten() for p in params])
            dist.all_reduce(flat, dist.ReduceOp.AVG, group)
            for p, grad in zip(params, flat.split([p.numel() for p in params])):
                p.grad = grad.view_as(p)
        """,
    ),
    wrong(
        "batch_gradients",
        "a mean of the ranks' means",
        says="mean of means",
        edit=(COUNT, "    count = count * dist.get_world_size(group)\n"),
    ),
    wrong(
        "batch_gradients",
        "averages what was already divided",
        says="off by the number of ranks",
        edit=("(loss * dist.get_world_size(group))", "loss"),
    ),
    wrong(
        "batch_gradients",
        "reduces after every microbatch",
        says="reduce after the last",
        edit=(REDUCE, "    " + REDUCE),
    ),
    wrong(
        "batch_gradients",
        "counts the padding",
        says="do not count padding",
        edit=("(targets != IGNORE).sum()", "torch.tensor(targets.numel())"),
    ),
    wrong(
        "batch_gradients",
        "reduces on the first microbatch only",
        says="In every microbatch",
        edit=(REDUCE, "        if tokens is microbatches[0][0]:\n        " + REDUCE),
    ),
    right(
        "batch_gradients",
        "divides at the end",
        source="""
        def batch_gradients(model, microbatches, group=None):
            totals = torch.zeros(2)
            for tokens, targets in microbatches:
                loss = token_loss(model(tokens), targets)
                loss.backward()
                totals += torch.tensor([loss.item(), (targets != IGNORE).sum()])
            dist.all_reduce(totals, group=group)
            for param in model.parameters():
                dist.all_reduce(param.grad, group=group)
                param.grad /= totals[1]
            return float(totals[0] / totals[1])
        """,
    ),
    wrong(
        "Buckets",
        "sends everything in finish",
        says="Send from the hook",
        edit=("self.ready.add(param)", "return"),
    ),
    wrong(
        "Buckets",
        "waits in the hook",
        says="nothing overlaps",
        edit=[("        handle.wait()\n", "        pass\n"), ("async_op=True", "async_op=False")],
    ),
    wrong(
        "Buckets",
        "sends a bucket before it is full",
        says="before the backward pass computed it",
        edit=("not self.ready.issuperset(bucket)", "self.ready.isdisjoint(bucket)"),
    ),
    wrong(
        "Buckets",
        "keeps the last step's marks",
        says="ready for the next",
        edit=(
            "grad.view_as(param)\n        self.ready, self.sent = set(), []",
            "grad.view_as(param)\n        self.sent = []",
        ),
    ),
    wrong(
        "Buckets",
        "never sends a bucket that did not fill",
        says="never fills",
        edit=(
            "for bucket in self.buckets[len(self.sent) :]:\n            self.send(bucket)",
            "pass",
        ),
    ),
    right(
        "Buckets",
        "counts down, and copies back",
        source="""
        class Buckets:
            def __init__(self, buckets, group=None):
                self.buckets, self.group = buckets, group
                self.reset()
                for i, bucket in enumerate(buckets):
                    for p in bucket:
                        p.register_post_accumulate_grad_hook(lambda p, i=i: self.arrived(i))

            def reset(self):
                self.missing, self.works = [len(b) for b in self.buckets], []

            def arrived(self, i):
                self.missing[i] -= 1
                self.flush()

            def flush(self):
                while len(self.works) < len(self.buckets) and not self.missing[len(self.works)]:
                    bucket = self.buckets[len(self.works)]
                    for p in bucket:
                        if p.grad is None:
                            p.grad = torch.zeros_like(p)
                    flat = nn.utils.parameters_to_vector(p.grad for p in bucket)
                    work = dist.all_reduce(flat, dist.ReduceOp.AVG, self.group, async_op=True)
                    self.works.append((work, flat, bucket))

            def finish(self):
                self.missing = [0] * len(self.buckets)
                self.flush()
                for work, flat, bucket in self.works:
                    work.wait()
                    nn.utils.vector_to_parameters(flat, [p.grad for p in bucket])
                self.reset()
        """,
    ),
    right(
        "epoch_shard",
        "a cold reader's: shuffles a list",
        source="""
        def epoch_shard(size, epoch, rank, ranks):
            import random
            order = list(range(size))
            random.Random(epoch).shuffle(order)
            return order[rank::ranks]
        """,
    ),
    wrong(
        "epoch_shard",
        "a cold reader's: rotates",
        says="not shuffled",
        source="""
        def epoch_shard(size, epoch, rank, ranks):
            return [(i + epoch) % size for i in range(size)][rank::ranks]
        """,
    ),
    wrong(
        "broadcast_model",
        "a cold reader's: the state dict",
        says="not persistent",
        source="""
        def broadcast_model(model, group=None):
            for tensor in model.state_dict().values():
                dist.broadcast(tensor, group=group, group_src=0)
        """,
    ),
    wrong(
        "average_gradients",
        "a cold reader's: throws the stand-in away",
        says="has no gradient",
        source="""
        def average_gradients(model, group=None):
            for p in model.parameters():
                if p.requires_grad:
                    grad = torch.zeros_like(p) if p.grad is None else p.grad
                    dist.all_reduce(grad, group=group)
                    grad /= dist.get_world_size(group)
        """,
    ),
    right(
        "batch_gradients",
        "a cold reader's: counts in Python",
        source="""
        def batch_gradients(model, microbatches, group=None):
            count = torch.tensor(sum(int((t != IGNORE).sum()) for _, t in microbatches))
            dist.all_reduce(count, group=group)
            total = torch.zeros(())
            for tokens, targets in microbatches:
                loss = token_loss(model(tokens), targets) / count
                (loss * dist.get_world_size(group)).backward()
                total += loss.detach()
            average_gradients(model, group)
            dist.all_reduce(total, group=group)
            return total.item()
        """,
    ),
    wrong(
        "batch_gradients",
        "a cold reader's: one backward for all",
        says="in memory at once",
        source="""
        def batch_gradients(model, microbatches, group=None):
            count = sum((t != IGNORE).sum() for _, t in microbatches)
            dist.all_reduce(count, group=group)
            loss = sum(token_loss(model(x), t) for x, t in microbatches) / count
            (loss * dist.get_world_size(group)).backward()
            average_gradients(model, group)
            total = loss.detach().clone()
            dist.all_reduce(total, group=group)
            return total.item()
        """,
    ),
    wrong(
        "epoch_shard",
        "counts from 1",
        says="numbered from 0",
        without="same way",
        edit=("order[rank::ranks]", "(order + 1)[rank::ranks]"),
    ),
    wrong(
        "epoch_shard",
        "every rank reads everything",
        says="the same list",
        without="Do not pad",
        edit=("order[rank::ranks]", "order"),
    ),
    wrong(
        "epoch_shard",
        "one example a rank",
        says="together they read",
        without="remainder",
        edit=("order[rank::ranks]", "order[rank : rank + 1]"),
    ),
    wrong(
        "epoch_shard",
        "pads as torch's sampler does",
        says="Do not pad",
        edit=("order[rank::ranks]", "torch.cat([order, order[: -size % ranks]])[rank::ranks]"),
    ),
    wrong(
        "average_gradients",
        "never communicates",
        says="local gradient",
        without="wrong number|all zeros",
        edit=[("dist.all_reduce(param.grad, group=group)", "pass"), (DIVIDE, "pass")],
    ),
    wrong(
        "batch_gradients",
        "weights each microbatch's mean by its tokens",
        says="0 real tokens",
        without="mean of means",
        edit=(
            "token_loss(model(tokens), targets) / count",
            "token_loss(model(tokens), targets) / (n := (targets != IGNORE).sum()) * n / count",
        ),
    ),
    wrong(
        "Buckets",
        "takes the maximum",
        says="gradient of",
        without="before the backward|order|wrong parameter",
        edit=("dist.all_reduce(flat,", "dist.all_reduce(flat, dist.ReduceOp.MAX,"),
    ),
    wrong(
        "Buckets",
        "unpacks a bucket's layers in the other order",
        says="wrong parameter",
        edit=("zip(bucket, flat.split", "zip(bucket[2:] + bucket[:2], flat.split"),
    ),
    wrong(
        "Buckets",
        "sends float64",
        says="own dtype",
        without="buckets took",
        edit=[
            ("for grad in grads])", "for grad in grads]).double()"),
            ("grad.view_as(param)", "grad.view_as(param).float()"),
        ],
    ),
]
