"""What is to be planned: a model and a batch, on some hardware, with some software."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from shardlab.errors import InputError
from shardlab.hardware import Account, Cluster
from shardlab.hardware import Constants as Constants
from shardlab.model import Config
from shardlab.planner.models import MAX_SEQ
from shardlab.planner.sizes import Sizes
from shardlab.train.counts import Counts

# In "fp8", the blocks' matrix products take inputs that are cast to FP8. All else is as in "bf16".
PRECISIONS = ("fp32", "bf16", "fp16", "fp8")


class Software(NamedTuple):
    """The defaults describe `shardlab train`. Published runs used other code."""

    # Attention's s × s scores: never written out, saved for backward, or computed again there.
    scores: Literal["fused", "stored", "recomputed"] = "fused"
    dropout: bool = False  # count its masks even if the model's `Config` has no dropout
    overlaps_gradients: bool = True  # reduces them during the last backward
    scatters_boundaries: bool = False  # without sp, each tp rank still sends 1/tp of a boundary
    # Selective recomputation: the outputs of a block's two norms and of its activation function
    # are not saved, and backward computes them again. No product or message is repeated.
    selective: bool = False
    # Neighbouring elementwise kernels run as one and in place, as in Megatron-LM or if compiled.
    fuses_kernels: bool = False
    # Tensor parallelism's calls are slow to post once a model spans nodes: see `Account.stall`.
    # nanotron's runs show that and Megatron-LM's do not. For `shardlab train` it is not known.
    stalls: bool = True


@dataclass(frozen=True)
class Job:
    """`batch` is the global batch, in sequences."""

    model: Config | Sizes
    cluster: Cluster
    batch: int
    seq: int
    precision: str = "bf16"
    software: Software = Software()
    constants: Constants = Constants()

    def __post_init__(self) -> None:
        for name in ("batch", "seq"):
            if not 1 <= (size := getattr(self, name)) <= MAX_SEQ:
                raise InputError(f"--{name} must be from 1 to {MAX_SEQ:,}, not {size}")
        if self.precision not in PRECISIONS:
            raise InputError(f"--precision must be fp32, bf16, fp16 or fp8, not {self.precision!r}")
        if self.precision == "fp8":
            self.cluster.require_fp8()
        if self.seq > (most := self.config.positions):
            raise InputError(f"the model has {most} positions: use --seq {most} or less")

    @cached_property
    def config(self) -> Config:
        """The model, from which every prediction is computed."""
        return self.model.config if isinstance(self.model, Sizes) else self.model

    @cached_property
    def counts(self) -> Counts:
        return Counts(self.config)

    @cached_property
    def account(self) -> Account:
        return Account(self.cluster, self.constants)

    @property
    def itemsize(self) -> int:
        """The bytes of a weight or of an activation."""
        return 4 if self.precision == "fp32" else 2

    @property
    def peak_flops(self) -> float:
        """What MFU is a share of. For FP8 it is the rate in 16 bits, as is the custom."""
        return 1e12 * (self.cluster.fp32_tflops if self.itemsize == 4 else self.cluster.tflops)


def divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})
