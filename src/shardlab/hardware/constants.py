"""The hardware layer's constants: how close kernels and collectives come to a GPU's specifications.

`python -m benchmarks.fitting.hardware` fits them to measured kernels, and never to whole runs.
"""

from typing import NamedTuple


class Constants(NamedTuple):
    """The constants of one GPU. A share is a fraction of the rate in the GPU's specifications."""

    # Kernels, fitted.
    product_start: float  # seconds for the smallest matmul
    products: float  # the share of the 16-bit peak that large matmuls sustain
    fp8_products: float  # the same for FP8
    full_outputs: float  # a matmul with fewer outputs than this leaves some SMs without work
    attention: float  # the share of the peak for long sequences and a head size of 128
    short_sequence: float  # attention has half that rate on this many tokens
    softmax: float  # a score's softmax takes as long as this many FLOPs of attention's matmuls

    # Collectives in one node, fitted.
    latency: float  # seconds for any call
    hop: float  # seconds for each step around a ring
    links: float  # the share of a link's bandwidth that large messages reach
    own_shard: float  # the time to copy a rank's own shard, divided by the time to send it
    pipeline_fill: float  # seconds that NCCL's protocol for large messages takes to start
    switch: float  # if NVSwitch can sum, the share of the link at which it does; or else 0
    bus: float  # on PCIe, the share of one link that three or more GPUs have together; or else 0

    # Assumed, because the public tables do not measure them.
    kernel_start: float = 3e-6  # seconds for an empty kernel
    memory: float = 0.85  # the share of the memory's bandwidth that other kernels reach
    attention_backward: float = 0.85  # backward's FLOP/s, divided by forward's
    # FlashAttention-2 and FlexAttention do not use all of the newer GPUs' tensor core instructions.
    generic_attention: float = 1.0  # their rate, divided by that of the measured kernel
    overlap: float = 0.12  # the share of the SMs that a running collective takes: 16 of 132
    network: float = 0.9  # the share of a network card's bandwidth that messages reach
    network_hop: float = 10e-6  # seconds for a message to reach another node
    host_link: float = 0.8  # the share of PCIe's bandwidth that a copy of pinned memory reaches

    # Measured on an H100. cuBLAS's fast 16-bit kernels need rows of a multiple of 8 elements.
    even_rows: float = 1.0  # the share of the peak that matmuls reach with other even row lengths
    odd_rows: float = 1.0  # the share of the peak that matmuls reach with odd row lengths


_HOPPER = {"generic_attention": 0.62, "even_rows": 0.265, "odd_rows": 0.125}

# The six GPUs whose kernels were measured. Each has a line for kernels and one for collectives.
MEASURED = {
    "a100": Constants(
        *(12.6e-6, 0.773, 0.6, 157000, 0.657, 394, 100),
        *(10.6e-6, 0.797e-6, 0.7, 0.346, 24e-6, 0, 0),
    ),
    "h100": Constants(
        *(4.46e-6, 0.725, 0.535, 489000, 0.634, 850, 187),
        *(5.37e-6, 0.793e-6, 0.756, 0.383, 13.3e-6, 0.506, 0),
        **_HOPPER,
    ),
    "h200": Constants(
        *(4.13e-6, 0.699, 0.569, 409000, 0.615, 761, 197),
        *(5.12e-6, 0.9e-6, 0.769, 0.38, 12.3e-6, 0.516, 0),
        **_HOPPER,
    ),
    "l40s": Constants(
        *(2.89e-6, 0.517, 0.445, 238000, 0.574, 383, 100),
        *(5.28e-6, 1.06e-6, 0.681, 0.0885, 13.5e-6, 0, 0.59),
        overlap=0.03,  # NCCL needs only a few SMs to fill PCIe
    ),
    "b200": Constants(
        *(3.23e-6, 0.636, 0.479, 953000, 0.568, 1020, 784),
        *(8.27e-6, 1.29e-6, 0.734, 0.53, 17e-6, 0.407, 0),
        generic_attention=0.45,
    ),
    "nvl72": Constants(
        *(3.02e-6, 0.603, 0.461, 949000, 0.552, 1120, 556),
        *(8.84e-6, 1.21e-6, 0.744, 0.588, 13.6e-6, 0, 0),
        generic_attention=0.45,
    ),
}

_LINK_FIELDS = ("latency", "hop", "links", "own_shard", "pipeline_fill", "switch", "bus", "overlap")
_PCIE_LINKS = {name: getattr(MEASURED["l40s"], name) for name in _LINK_FIELDS}

CONSTANTS = MEASURED | {
    "a100-40gb": MEASURED["a100"],  # the same chip, with less and slower memory
    "t4": MEASURED["l40s"],  # both are PCIe cards whose power limit is low for their peak
    # Its peak is halved when sums are in fp32, so its matmuls are not limited by power.
    "rtx4090": MEASURED["a100"]._replace(**_PCIE_LINKS),
}
