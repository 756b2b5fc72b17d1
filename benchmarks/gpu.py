"""On one GPU: the trainer beside a plain PyTorch loop, and the cost model beside measurements."""

import gc
import math
import statistics
import time
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from tabulate import tabulate
from torch.nn.attention import SDPBackend, sdpa_kernel

import shardlab
from shardlab.doctor import speed
from shardlab.emulator.training import emulate_training
from shardlab.hardware import GPUS, Account, Cluster, Software
from shardlab.model import GPT, on_meta
from shardlab.planner import Job, estimate
from shardlab.planner.models import MODELS
from shardlab.ranks import clock
from shardlab.ranks.devices import gpus
from shardlab.train import Layout, Trainer

STEPS = {  # a model, and the sequences and tokens of its batch
    "GPT-2, 1 × 256": (MODELS["gpt2"], 1, 256),
    "GPT-2, 16 × 1,024": (MODELS["gpt2"], 16, 1024),
    "the same, with a vocabulary of 50,304": (replace(MODELS["gpt2"], vocab=50304), 16, 1024),
    "Qwen3 0.6B, 4 × 2,048": (MODELS["qwen3-0.6b"], 4, 2048),
    "Qwen3 1.7B, 1 × 4,096": (MODELS["qwen3-1.7b"], 1, 4096),
    "4 blocks of Llama 3 8B, 1 × 8,192": (replace(MODELS["llama3-8b"], layers=4), 1, 8192),
}
ATTENTION = [(seq, head_dim) for head_dim in (64, 128) for seq in (1024, 4096, 16384)]
TOKENS, WIDTH = 32768, 4096  # of each attention call


def seconds_of(work, repeats=10, rounds=3):
    """Return the median time of a call. The GPU is waited for only after each round of calls."""
    work(), work()
    times = []
    for _ in range(rounds):
        start = clock(meet=False)
        for _ in range(repeats):
            work()
        times.append((clock(meet=False) - start) / repeats)
    return statistics.median(times)


def random_weights(config):
    """Like `seeded`, but on the GPU, where billions of weights take no time."""
    shapes = config.shapes()

    def draw(name):
        generator = torch.Generator("cuda").manual_seed(list(shapes).index(name))
        noise = 0.02 * torch.randn(shapes[name], device="cuda", generator=generator)
        return noise + ("norm" in name and name.endswith("weight"))

    return draw


def ours(config, batch, seq):
    options = {"dtype": torch.bfloat16, "clip": 1.0, "weights": random_weights(config)}
    trainer = Trainer(config, Layout(), shardlab.init(), batch=batch, seq=seq, **options)
    return lambda tokens, targets: trainer.step(tokens, targets, speed.LR)[0]


def plain(config, batch, seq):
    with on_meta():
        model = GPT(config)
    model, weights = model.to_empty(device=shardlab.init()), random_weights(config)
    for name, param in model.named_parameters():
        param.detach().copy_(weights(name))
    return speed.plain_loop(model, torch.bfloat16)


def measure_step(build, config, batch, seq):
    """Return the first step's loss, and the time and the peak tensor bytes of later steps."""
    gc.collect()
    torch.cuda.empty_cache()
    generator = torch.Generator().manual_seed(0)
    data = torch.randint(config.vocab, (2, batch, seq), generator=generator).cuda()
    step = partial(build(config, batch, seq), *data)
    loss = step()
    torch.cuda.reset_peak_memory_stats()
    return loss, seconds_of(step, repeats=4), torch.cuda.max_memory_allocated()


def measure_attention(seq, head_dim, flash):
    shape = 4, TOKENS // seq, seq, WIDTH // head_dim, head_dim
    *inputs, grad = torch.randn(shape, device="cuda", dtype=torch.bfloat16).transpose(2, 3)
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION) if flash else nullcontext():
        forward = partial(F.scaled_dot_product_attention, *inputs, is_causal=True)
        out = forward()
        backward = partial(torch.autograd.grad, out, inputs, grad, retain_graph=True)
        return out.grad_fn.name(), seconds_of(forward, 3), seconds_of(backward, 3)


def measure_linear(account, outputs, tokens=8192, inputs=4096):
    """Return the measured and the predicted seconds of a linear layer's three matmuls."""
    shapes = (tokens, inputs), (outputs, inputs), (tokens, outputs)
    x, weight, grad = (torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in shapes)
    measured = seconds_of(lambda: (x @ weight.T, grad @ weight, grad.T @ x), 2)
    return measured, 3 * account.product(tokens, outputs, inputs, 2, alignment=outputs)


def measure_kernels(account):
    """Return the measured and the predicted seconds of the other things that the model assumes."""
    x, y, z = torch.randn(3, 8192, 8192, device="cuda", dtype=torch.bfloat16)
    matmul, small = partial(torch.mm, x, y, out=z), x[0, :8].clone()
    pageable, pinned = x.cpu(), x.cpu().pin_memory()
    linear = {
        f"a linear layer with {outputs:,} outputs": measure_linear(account, outputs)
        for outputs in (8200, 8202, 8201)
    }
    time.sleep(1)
    burst = seconds_of(matmul, 5)
    seconds_of(matmul, 1000)
    sustained = Account(account.cluster, software=Software()).product(8192, 8192, 8192, 2)
    return {
        "a matmul of 8,192³, in a burst": (burst, account.product(8192, 8192, 8192, 2)),
        "the same, after seconds of matmuls": (seconds_of(matmul, 200), sustained),
        **linear,
        "a sum of two 134 MB tensors": (seconds_of(lambda: x + y), account.traffic(3 * x.nbytes)),
        "134 MB from pinned memory": (
            seconds_of(partial(x.copy_, pinned)),
            account.host_copy(x.nbytes, pinned=True),
        ),
        "134 MB from pageable memory": (
            seconds_of(partial(x.copy_, pageable), 3),
            account.host_copy(x.nbytes, pinned=False),
        ),
        "launching a tiny kernel, without autograd": (
            seconds_of(lambda: small + small, 1000),
            account.launch,
        ),
    }


def beside(measured, predicted, unit):
    return [f"{float(f'{measured / unit:.3g}'):,g}", f"{predicted / measured - 1:+.0%}"]


def show(rows, *header):
    print(tabulate(rows, header, "github", disable_numparse=True), end="\n\n", flush=True)


def measure_all(cluster):
    shardlab.init()
    account = Account(cluster)
    kernels = measure_kernels(account)
    attention = {
        (*sizes, flash): measure_attention(*sizes, flash)
        for flash in (False, True)
        for sizes in ATTENTION
    }
    steps = {
        name: [measure_step(build, *case) for build in (ours, plain)]
        for name, case in STEPS.items()
    }
    return kernels, attention, steps


def show_attention(account, measured):
    rows = []
    for (seq, head_dim, generic), (kernel, forward, backward) in measured.items():
        flops = 2 * TOKENS * seq * WIDTH  # two matmuls, on the half that is not masked
        predict = partial(
            account.attention, itemsize=2, seq=seq, head_dim=head_dim, generic=generic
        )
        rows.append(
            [
                *(kernel.removeprefix("ScaledDotProduct").removesuffix("Backward0"), head_dim, seq),
                *beside(forward, predict(flops), 1e-3),
                *beside(backward, predict(2.5 * flops, backward=True), 1e-3),
                f"{2.5 * forward / backward:.2f}",
            ]
        )
    columns = "Forward, ms", "Error", "Backward, ms", "Error", "Backward's FLOP/s ÷ forward's"
    show(rows, "Kernel", "Head size", "Tokens", *columns)


def show_steps(cluster, measured):
    rows = []
    for name, ((loss, seconds, peak), (plain_loss, plain_seconds, plain_peak)) in measured.items():
        assert math.isclose(loss, plain_loss, rel_tol=0.01), (name, loss, plain_loss)
        config, batch, seq = STEPS[name]
        emulated = emulate_training(config, Layout(), cluster, batch=batch, seq=seq)
        planned = estimate(Job(config, cluster, batch, seq), Layout())
        rows.append(
            [
                *(name, f"{1e3 * plain_seconds:.3g}", *beside(seconds, emulated.seconds, 1e-3)),
                *(f"{planned.seconds / seconds - 1:+.0%}", f"{plain_peak / 1e9:.3g}"),
                *beside(peak, emulated.peak_bytes, 1e9),
                f"{planned.peak_bytes / peak - 1:+.0%}",
            ]
        )
    errors = "Emulator", "Planner"
    show(
        rows, "Model and batch", "Plain, ms", "Ours, ms", *errors, "Plain, GB", "Ours, GB", *errors
    )


def main():
    if not gpus():
        return print("This benchmark needs a GPU, and is left out.")
    gpu = torch.cuda.get_device_properties()
    kind = next((kind for kind in GPUS if kind in gpu.name.lower()), None)
    if not kind or gpu.total_memory < 70e9:
        return print(f"This benchmark needs 80 GB and one of {', '.join(GPUS)}, and is left out.")
    print(f"{gpu.name}, torch {torch.__version__}\n")
    cluster = Cluster.of(kind, 1)
    run = shardlab.launch(
        measure_all, cluster, ranks=1, backend="nccl", referee=False, timeout=None
    )
    kernels, attention, steps = run.results[0]
    show([[name, *beside(*times, 1e-6)] for name, times in kernels.items()], "", "µs", "Error")
    show_attention(Account(cluster), attention)
    show_steps(cluster, steps)


if __name__ == "__main__":
    main()
