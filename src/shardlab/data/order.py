"""The order of the examples: an endless stream of shuffled epochs, divided among the ranks.

The stream depends only on the seed, so a run can resume at any position, on any number of ranks.
"""

import hashlib

import torch.distributed as dist
from torch.distributed import ProcessGroup

_ROUNDS = 4


def sample(
    position: int, batch: int, size: int, seed: int, group: ProcessGroup | None = None
) -> list[int]:
    """Return this rank's examples from the global batch that starts at `position` in the stream."""
    positions = range(position + dist.get_rank(group), position + batch, dist.get_world_size(group))
    return [shuffled(index, size, seed) for index in positions]


def shuffled(position: int, size: int, seed: int) -> int:
    """Return which of `size` examples is at `position` in the stream. Each epoch has a new order.

    Unlike `randperm`, this needs no memory, however large the corpus is.
    """
    epoch, index = divmod(position, size)
    half_bits = (size.bit_length() + 1) // 2
    # The network permutes a range somewhat larger than `size`. Applying it again until the result
    # is in range ("cycle walking") gives a permutation of the smaller range.
    while True:
        index = _feistel(index, half_bits, key=f"{seed} {epoch}")
        if index < size:
            return index


def _feistel(number: int, half_bits: int, key: str) -> int:
    """A Feistel network: a permutation, chosen by `key`, of the numbers of 2 × `half_bits` bits.

    A round mixes a hash of one half into the other half, and swaps them. That can be undone
    whatever the hash is, so no two numbers get the same result.
    """
    left, right = divmod(number, 2**half_bits)
    for round_number in range(_ROUNDS):
        digest = hashlib.sha256(f"{key} {round_number} {right}".encode()).digest()
        left, right = right, left ^ (int.from_bytes(digest) % 2**half_bits)
    return left * 2**half_bits + right
