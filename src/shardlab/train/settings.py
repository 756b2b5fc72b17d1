"""The settings of a training job, and its learning-rate schedule."""

import math
from dataclasses import dataclass

from shardlab.errors import InputError
from shardlab.model import PRESETS
from shardlab.parallel.precision import DTYPES

Files = str | tuple[str, ...] | None  # as a job's settings keep them
MAX_TOKENS = 2**26  # in a batch: four times Llama 3's largest
_NOT_NEGATIVE = ("lr", "warmup", "weight_decay", "clip", "save_every", "save_minutes", "eval_every")
_POSITIVE = ("steps", "batch", "seq")


@dataclass(frozen=True)
class Settings:
    """What decides the loss curve, and when to save it. The fields are `shardlab train`'s flags."""

    model: str = "tiny"
    data: Files = None
    steps: int = 100
    batch: int = 8
    seq: int = 64
    lr: float | None = None  # 1e-3 for a preset, 5e-5 for pretrained weights
    warmup: int | None = None  # `prepare` chooses: none for a preset, 5% of the steps otherwise
    weight_decay: float = 0.01
    clip: float = 1.0
    seed: int = 0
    precision: str = "fp32"
    save_every: int = 0
    encoding: str | None = None
    eval_every: int = 0
    eval_data: Files = None
    mask_documents: bool = False
    optimizer: str = "adamw"
    save_minutes: float = 10
    # Not a flag: the step at which `steps` was last changed, and the rate's share of its peak.
    decay_from: tuple[int, float] | None = None

    def __post_init__(self) -> None:
        for name in "data", "eval_data", "decay_from":
            if isinstance(files := getattr(self, name), list):  # as JSON gives several
                object.__setattr__(self, name, tuple(files))
        for name in *_NOT_NEGATIVE, *_POSITIVE:
            low = 1 if name in _POSITIVE else 0
            if (value := getattr(self, name)) is not None and not low <= value < math.inf:
                raise InputError(f"--{name.replace('_', '-')} must be {low} or more, not {value}")
        if self.precision not in DTYPES:
            raise InputError(f"--precision must be one of {', '.join(DTYPES)}")
        if self.batch * self.seq > MAX_TOKENS:
            raise InputError(
                f"--batch × --seq is {self.batch * self.seq:,} tokens, and the limit is "
                f"{MAX_TOKENS:,}: --batch counts sequences, so lower it"
            )

    def evaluates_after(self, step: int) -> bool:
        """With `eval_data` and no `eval_every`, only before the first step and after the last."""
        return step == self.steps or bool(self.eval_every and step % self.eval_every == 0)

    def saves_after(self, step: int) -> bool:
        return step == self.steps or bool(self.save_every and step % self.save_every == 0)

    def rate(self, step: int) -> float:
        """The learning rate. With a warm-up it rises linearly, then falls by a cosine to 10%."""
        default = 1e-3 if self.model in PRESETS else 5e-5
        peak = default if self.lr is None else self.lr
        if self.warmup and step <= self.warmup:
            return peak * step / self.warmup
        return peak * self.fraction_of_peak(step)

    def fraction_of_peak(self, step: int) -> float:
        """The cosine decay, for a step after the warm-up."""
        if not self.warmup:
            return 1.0
        start, share = self.decay_from or (self.warmup, 1.0)
        done = (step - start) / max(1, self.steps - start)
        return 0.1 + (share - 0.1) / 2 * (1 + math.cos(math.pi * done))
