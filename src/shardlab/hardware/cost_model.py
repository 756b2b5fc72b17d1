"""The cost model: how long a kernel, a message or a collective takes on a cluster."""

import math
from dataclasses import dataclass

from shardlab.errors import InputError
from shardlab.hardware.constants import Constants
from shardlab.hardware.gpus import Cluster
from shardlab.hardware.software import BURST, Software

COLLECTIVES = (
    *("all_reduce", "all_gather", "reduce_scatter", "all_to_all"),
    *("broadcast", "reduce", "gather", "scatter", "barrier"),
)


@dataclass(frozen=True, init=False)
class Account:
    """The cost model of a cluster, used by the planner and the emulator. Results are in seconds.

    By default, `constants` are those of the cluster's GPU, and kernels are as fast as they were
    measured. In a long training run they are slower: pass a `Software` for that.
    """

    cluster: Cluster
    constants: Constants
    software: Software

    def __init__(
        self, cluster: Cluster, constants: Constants | None = None, software: Software | None = None
    ) -> None:
        object.__setattr__(self, "cluster", cluster)
        object.__setattr__(self, "constants", constants or cluster.constants)
        object.__setattr__(self, "software", software or BURST)

    @property
    def launch(self) -> float:
        """The host's time to launch one kernel."""
        return self.software.launch

    @property
    def posting(self) -> float:
        """The host's time to post one collective or one batch of messages."""
        return self.software.posting

    def product(
        self, m: float, n: float, k: float, itemsize: int, batch: float = 1, alignment: int = 8
    ) -> float:
        """The time of `batch` (m, k) × (k, n) matmuls in one kernel. `itemsize` 1 means FP8.

        `alignment` is the greatest common divisor of the three matrices' row lengths in memory.
        """
        constants = self.constants
        if not m * n * k * batch:
            return constants.kernel_start
        share = constants.products * self.software.sustained
        if itemsize == 1:
            share = constants.fp8_products * self.software.fp8_speed
        outputs = max(batch * m * n, constants.full_outputs)  # idle SMs save no time
        computing = 2 * outputs * k / (share * self._peak(itemsize))
        if itemsize == 2 and alignment % 8:
            share = constants.odd_rows if alignment % 2 else constants.even_rows
            computing = max(computing, 2 * batch * m * n * k / (share * self._peak(itemsize)))
        moved = batch * (itemsize * (m * k + k * n) + max(2, itemsize) * m * n)
        return constants.product_start + max(computing, moved / self._memory_rate)

    def attention(
        self,
        flops: float,
        itemsize: int,
        *,
        seq: float = 4096,
        head_dim: float = 128,
        backward: bool = False,
        generic: bool = False,
    ) -> float:
        """The time of a fused attention kernel, in which a query meets up to `seq` keys.

        `flops` must not include the masked scores. Backward has 2.5 times the FLOPs of forward.
        `generic` means FlashAttention-2 or FlexAttention, in place of the GPU's best kernel.
        """
        constants = self.constants
        share = constants.attention * self.software.sustained
        share /= 1 + constants.short_sequence / max(1, seq)
        # Each score has 4 × head_dim FLOPs of matmuls, and a softmax whatever the head size.
        share *= (1 + constants.softmax / (4 * 128)) / (1 + constants.softmax / (4 * head_dim))
        if backward:
            share *= constants.attention_backward
        if generic or self.software.generic_attention:
            share *= constants.generic_attention
        return constants.kernel_start + flops / (share * self._peak(itemsize))

    def traffic(self, nbytes: float) -> float:
        """The time of a memory-bound kernel that reads and writes `nbytes` in total."""
        return self.constants.kernel_start + nbytes / self._memory_rate

    def host_copy(self, nbytes: float, pinned: bool) -> float:
        """The time to copy `nbytes` between the GPU and the host's memory, in either direction.

        A copy of pageable memory goes through a pinned buffer, which we assume halves its rate.
        """
        rate = 1e9 * self.cluster.host * self.constants.host_link * (1 if pinned else 0.5)
        return self.constants.latency + nbytes / rate

    def contention(self, seconds: float) -> float:
        """The time that kernels lose if they run beside a collective for `seconds`.

        NCCL's kernels run on the same SMs as the matmuls, so overlap is never free.
        """
        return self.constants.overlap * seconds

    def exposed(self, communicating: float, computing: float) -> float:
        """The time that communication adds to the kernels that it runs beside."""
        return max(communicating - computing, self.contention(communicating))

    def message(self, nbytes: float, same_node: bool) -> float:
        """The time to send `nbytes` from one GPU to another."""
        constants = self.constants
        if same_node:
            return self._call(constants.hop, nbytes / self._link_rate(ranks=2))
        return self._call(constants.network_hop, nbytes / self._network_rate)

    def collective(self, kind: str, nbytes: float, ranks: int, nodes: int) -> float:
        """The time of one of `COLLECTIVES` among `ranks` GPUs on `nodes` nodes.

        `nbytes` is the size of the full tensor: the output of an all-gather or a gather, the input
        of a reduce-scatter or a scatter, or one rank's input to an all-to-all.
        """
        if kind not in COLLECTIVES:
            raise InputError(f"no collective is called {kind!r}: use {', '.join(COLLECTIVES)}")
        if ranks == 1:
            return 0.0
        constants, per_node, shard = self.constants, ranks / nodes, nbytes / ranks
        link = self._link_rate(per_node)
        if kind in ("all_to_all", "gather", "scatter"):  # one direct message to each rank
            inside = (per_node - 1 + constants.own_shard) * shard / link
            outside = (ranks - per_node) * shard / self._network_rate
            hops = (math.log2(per_node) + ranks - per_node) * constants.hop
            return self._call(hops + (nodes > 1) * constants.network_hop, max(inside, outside))

        # Between nodes, NCCL runs a ring through the network card of each of the group's GPUs.
        cards = per_node * self._network_rate if nodes > 1 else math.inf

        def ring(steps: int) -> float:
            return shard * max((steps + constants.own_shard) / link, steps / cards)

        if kind in ("all_gather", "reduce_scatter"):
            hops = (ranks - nodes) * constants.hop + (nodes - 1) * constants.network_hop
            return self._call(hops, ring(ranks - 1))
        # The others go along a chain inside each node, and a tree between the nodes.
        hops = (per_node - 1) * constants.hop + math.log2(nodes) * constants.network_hop
        if kind in ("broadcast", "reduce"):
            return self._call(hops, nbytes / min(link, cards))
        sending = ring(2 * (ranks - 1))  # a barrier is an all-reduce of no bytes
        if constants.switch and nodes == 1:  # the switch sums, so each GPU sends its tensor once
            sending = min(sending, nbytes / (1e9 * self.cluster.nvlink * constants.switch))
        return self._call(2 * hops, sending)

    def _call(self, hops: float, sending: float) -> float:
        """Add the latencies to `sending`, which is the time for the bytes at the full rate.

        NCCL uses the faster of two protocols: one has half the rate, and one is slow to start.
        """
        return self.constants.latency + hops + sending + min(sending, self.constants.pipeline_fill)

    def _peak(self, itemsize: int) -> float:
        cluster = self.cluster
        if itemsize > 1:
            return 1e12 * (cluster.tflops if itemsize == 2 else cluster.fp32_tflops)
        cluster.require_fp8()
        return 1e12 * cluster.fp8_tflops

    @property
    def _memory_rate(self) -> float:
        return 1e9 * self.cluster.hbm * self.constants.memory

    def _link_rate(self, ranks: float) -> float:
        """Bytes per second from each of `ranks` GPUs of a node that send at the same time."""
        constants = self.constants
        is_shared = constants.bus and ranks > 2  # two GPUs have a PCIe switch to themselves
        return 1e9 * self.cluster.nvlink * (constants.bus / ranks if is_shared else constants.links)

    @property
    def _network_rate(self) -> float:
        """Bytes per second through one network card."""
        return 1e9 * self.cluster.network * self.constants.network
