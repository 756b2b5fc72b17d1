"""Floating-point formats from 64 bits down to 4, and rounding to any of them.

Values stay in the tensor's own dtype: this shows what a format would lose, on any machine.
"""

import math
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Format:
    """A sign, then `exponent` and `mantissa` bits.

    `overflow` says what a value becomes if it is too large. "inf" reserves the highest exponent, as
    in IEEE 754. "nan" reserves only the highest bit pattern, and "largest" reserves nothing.
    """

    exponent: int
    mantissa: int
    overflow: Literal["inf", "nan", "largest"] = "inf"

    @property
    def bits(self) -> int:
        return 1 + self.exponent + self.mantissa

    @property
    def bias(self) -> int:
        return 2 ** (self.exponent - 1) - 1

    @property
    def epsilon(self) -> float:
        """The gap between 1 and the next value."""
        return 2.0**-self.mantissa

    @property
    def smallest_normal(self) -> float:
        return 2.0 ** (1 - self.bias)

    @property
    def smallest(self) -> float:
        return self.smallest_normal * self.epsilon

    @property
    def largest(self) -> float:
        top = self.bias if self.overflow == "inf" else self.bias + 1
        return 2.0**top * (2 - self.epsilon * (2 if self.overflow == "nan" else 1))


FORMATS = {
    "FP64": Format(11, 52),
    "FP32": Format(8, 23),
    "TF32": Format(8, 10),
    "FP16": Format(5, 10),
    "BF16": Format(8, 7),
    "FP8 E4M3": Format(4, 3, "nan"),
    "FP8 E5M2": Format(5, 2),
    "FP6 E2M3": Format(2, 3, "largest"),
    "FP6 E3M2": Format(3, 2, "largest"),
    "FP4 E2M1": Format(2, 1, "largest"),
}
"""The floating-point formats, by name."""


def round_to(x: Tensor, to: Format, *, saturate: bool = False) -> Tensor:
    """The nearest value of the format, ties to even. NaN stays NaN, even where it has no code."""
    wide = x.double()
    # Between two powers of two the values are evenly spaced; below the smallest normal, too.
    exponent = (wide.frexp().exponent - 1).clamp(min=1 - to.bias)
    gap = torch.exp2((exponent - to.mantissa).double())
    rounded = (wide / gap).round() * gap
    beyond = {"inf": math.inf, "nan": math.nan, "largest": to.largest}[to.overflow]
    size = rounded.abs().masked_fill(rounded.abs() > to.largest, to.largest if saturate else beyond)
    return size.copysign(wide).to(x.dtype)


def round_in_tiles(x: Tensor, to: Format, tile: tuple[int, int]) -> Tensor:
    """Round a matrix with one scale for each tile, which maps the tile's maximum to `to.largest`.

    DeepSeek-V3 uses E4M3, with tiles of (1, 128) for activations and (128, 128) for weights.
    """
    rows, columns = x.shape
    peaks = F.max_pool2d(x.abs()[None], tile, ceil_mode=True)[0]
    peaks = peaks.repeat_interleave(tile[0], 0).repeat_interleave(tile[1], 1)[:rows, :columns]
    scale = (peaks / to.largest).clamp(min=torch.finfo(x.dtype).tiny)
    return round_to(x / scale, to, saturate=True) * scale
