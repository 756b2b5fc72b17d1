"""The costs of special kernels and of copies to and from the host, and the GPU's description."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.attention.varlen import varlen_attn

import shardlab
from shardlab import RankError
from shardlab.hardware import Account, Cluster, Software
from shardlab.trace import span

ACCOUNT = Account(Cluster.of("h100", 1), software=Software())  # at the rate of training
SEQ, HEADS, DIM, BLOCK = 16384, 64, 128, 128


def half(*shape):
    return torch.empty(shape, device="cuda", dtype=torch.bfloat16, requires_grad=True)


def emulate(fn, *args, cluster="h100:1"):
    """Return the run, and the seconds and the extra memory of each span."""
    run = shardlab.emulate(fn, *args, cluster=cluster)
    spans = run.trace.spans[0]
    memory = {each.name: each.peak_memory - each.memory_before for each in spans}
    return run, {each.name: each.end - each.start for each in spans}, memory


def attention_seconds(scores, seq, backward=False, generic=True):
    flops = 4 * scores * HEADS * DIM * (2.5 if backward else 1)
    return ACCOUNT.attention(flops, 2, seq=seq, head_dim=DIM, backward=backward, generic=generic)


def attend():
    q, kv = half(1, HEADS, SEQ, DIM), half(1, 8, SEQ, DIM)
    document = torch.arange(SEQ, device="cuda") // (SEQ // 4)
    masks = {
        "causal": lambda b, h, i, j: i >= j,
        "window": lambda b, h, i, j: (i >= j) & (i - j < 4 * BLOCK),
        "documents": lambda b, h, i, j: document[i] == document[j],
    }
    for name, mask in masks.items():
        blocks = create_block_mask(mask, None, None, SEQ, SEQ, device="cuda")
        with span(name):
            out = torch.compile(flex_attention)(q, kv, kv, block_mask=blocks, enable_gqa=True)
    with span("documents, backward"):
        torch.autograd.grad(out, q, out)
    with span("no mask"):
        flex_attention(q, kv, kv, lambda score, b, h, i, j: score + i - j, enable_gqa=True)

    packed = half(SEQ, HEADS, DIM)
    ends = torch.tensor([0, SEQ // 4, SEQ], device="cuda", dtype=torch.int32)
    with span("varlen"):
        out = varlen_attn(packed, packed, packed, ends, ends, SEQ, SEQ)
    with span("varlen, causal"):
        varlen_attn(packed, packed, packed, ends, ends, SEQ, SEQ, window_size=(-1, 0))

    for backend in SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.MATH:
        with span(backend.name), sdpa_kernel(backend):
            F.scaled_dot_product_attention(kv, kv, kv, is_causal=True)


def test_attention_costs_only_the_scores_that_its_mask_or_its_lengths_leave():
    run, seconds, memory = emulate(attend)
    rows, packed = SEQ // BLOCK, (1 + 9) / 16 * SEQ**2
    window = (5 * rows - 10) * BLOCK**2
    expected = {
        "causal": attention_seconds(rows * (rows + 1) / 2 * BLOCK**2, SEQ),
        "window": attention_seconds(window, 2 * window / SEQ),
        "documents": attention_seconds(SEQ**2 / 4, SEQ / 2),
        "documents, backward": attention_seconds(SEQ**2 / 4, SEQ / 2, backward=True),
        "no mask": attention_seconds(SEQ**2, SEQ),
        "varlen": attention_seconds(packed, packed / SEQ),
        "varlen, causal": attention_seconds(packed / 2, packed / SEQ),
        "CUDNN_ATTENTION": attention_seconds(SEQ**2 / 2 * 8 / HEADS, SEQ, generic=False),
        "FLASH_ATTENTION": attention_seconds(SEQ**2 / 2 * 8 / HEADS, SEQ),
    }
    assert {name: seconds[name] for name in expected} == pytest.approx(expected, rel=0.04)
    scores = 2 * 8 * SEQ**2
    assert max(memory["causal"], memory["CUDNN_ATTENTION"]) < scores / 10 < scores < memory["MATH"]
    assert run.notes == []


def multiply(use_fp8):
    x, experts = half(65536, 4096), half(8, 4096, 2048)
    ends = torch.arange(1, 9, device="cuda", dtype=torch.int32) * 8192
    halfway = ends // 2
    with span("grouped"):
        out = F.grouped_mm(x, experts, offs=ends)
    with span("backward"):
        torch.autograd.grad(out, (x, experts), out)
    with span("half is padding"):
        F.grouped_mm(x, experts, offs=halfway)
    if use_fp8:
        a, one = x.detach().to(torch.float8_e4m3fn), torch.ones((), device="cuda")
        with span("fp8"):
            torch._scaled_mm(a, a[:4096].t(), one, one, out_dtype=torch.bfloat16)


def test_a_grouped_matmul_multiplies_each_row_by_one_expert_and_fp8_has_its_own_rate():
    _, seconds, _ = emulate(multiply, True)
    grouped = ACCOUNT.product(8192, 2048, 4096, 2, 8)
    expected = {"grouped": grouped, "backward": 2 * grouped, "half is padding": grouped / 2}
    expected["fp8"] = ACCOUNT.product(65536, 4096, 4096, 1)
    assert seconds == pytest.approx(expected, rel=0.04)


@pytest.mark.extended
def test_an_a100_has_no_fp8_and_loops_over_the_groups():
    with pytest.raises(RankError, match=r"in FP8, which 1 × A100 does not have(.|\n)*_scaled_mm"):
        emulate(multiply, True, cluster="a100:1")
    one = Account(Cluster.of("a100", 1), software=Software()).product(8192, 2048, 4096, 2)
    assert 8 * one < emulate(multiply, False, cluster="a100:1")[1]["grouped"] < 8.5 * one


def describe():
    gpu = torch.cuda.get_device_properties(0)
    torch.empty(5000, dtype=torch.uint8, device="cuda")
    before = torch.cuda.memory_stats()["active_bytes.all.peak"]
    torch.cuda.reset_peak_memory_stats()
    kept = torch.empty(300, dtype=torch.uint8, device="cuda")
    peaks = before, torch.cuda.max_memory_allocated(), torch.accelerator.max_memory_allocated()
    bandwidth = 2e3 * gpu.memory_clock_rate * gpu.memory_bus_width / 8
    chip = torch.cuda.get_device_capability(), gpu.multi_processor_count, round(bandwidth / 1e9)
    return chip, peaks, gpu.total_memory - torch.cuda.mem_get_info()[0] - kept.nbytes


def test_the_gpu_reports_its_chip_and_its_memory():
    assert emulate(describe)[0].results[0] == (((9, 0), 132, 3350), (5000, 300, 300), 0)


def copy_beside_a_matmul():
    x, side = half(16384, 16384), torch.cuda.Stream()
    pageable = torch.empty(2**26)
    pinned, on_gpu = pageable.pin_memory(), torch.empty(2**26, device="cuda")
    copies = {
        "pinned": lambda: pinned.cuda(non_blocking=True),
        "pinned, blocking": lambda: pinned.to("cuda"),
        "pageable": lambda: pageable.to("cuda", non_blocking=True),
        "back": lambda: on_gpu.to("cpu", non_blocking=True),
        "back, pinned": lambda: torch.empty(2**26, pin_memory=True).copy_(on_gpu, True),
        "back, pageable": lambda: pageable.copy_(on_gpu, non_blocking=True),
    }
    for name, copy in copies.items():
        with span(name):
            with torch.cuda.stream(side):
                copy()
            x @ x
            torch.cuda.synchronize()
    with span("same stream"):
        copies["pinned"]()
        x @ x


def test_only_a_pinned_non_blocking_copy_on_another_stream_overlaps_with_compute():
    matmul = ACCOUNT.product(*[16384] * 3, 2)
    fast, slow = (ACCOUNT.host_copy(2**28, pinned) for pinned in (True, False))
    expected = dict.fromkeys(["pinned", "back", "back, pinned"], matmul)
    expected |= dict.fromkeys(["pinned, blocking", "same stream"], fast + matmul)
    expected |= dict.fromkeys(["pageable", "back, pageable"], slow + matmul)
    assert emulate(copy_beside_a_matmul)[1] == pytest.approx(expected, rel=0.02)


def train_with_fsdp(offload):
    from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard

    layer = torch.nn.Linear(8192, 8192, bias=False)
    fully_shard(layer, offload_policy=CPUOffloadPolicy() if offload else OffloadPolicy())
    optimizer = torch.optim.AdamW(layer.parameters())
    for _ in range(2):
        with span("step"):
            layer(torch.empty(8, 8192, device="cuda")).sum().backward()
            torch.cuda.synchronize()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.extended
def test_fsdps_cpu_offload_pays_for_the_weights_and_the_gradients_and_frees_the_state():
    kept, offloaded = (shardlab.emulate(train_with_fsdp, on, cluster="h100:2") for on in (0, 1))
    shard = 4 * 8192**2 // 2
    both_ways = 2 * ACCOUNT.host_copy(shard, pinned=True)
    assert offloaded.seconds - kept.seconds == pytest.approx(both_ways, rel=0.1)
    assert kept.memory_at_peak["optimizer state"] == 2 * shard
    assert offloaded.memory_at_peak["optimizer state"] == 0


@pytest.mark.parametrize(
    ("tokens", "outputs", "tflops"),
    [  # measured on an H100, over the three matmuls
        (16384, 50257, 124),
        (16384, 50258, 263),
        (16384, 50264, 758),
        (16383, 50264, 758),  # only the length of a row matters
    ],
)
def test_a_linear_layer_is_slow_unless_its_sizes_are_multiples_of_8(tokens, outputs, tflops):
    def work():
        shapes = (tokens, 768), (outputs, 768), (tokens, outputs)
        x, weight, grad = (
            torch.empty(shape, dtype=torch.bfloat16, device="cuda") for shape in shapes
        )
        return x @ weight.T, grad @ weight, grad.T @ x

    seconds = shardlab.emulate(work, cluster="h100:1").seconds
    assert 6 * tokens * 768 * outputs / seconds / 1e12 == pytest.approx(tflops, rel=0.1)
