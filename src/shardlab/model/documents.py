"""Sequences that are packed with several documents, one after another.

`documents[i, j]` is the ID of the document that token j of sequence i belongs to. With the document
mask and the positions from `positions_in`, each document gets the logits that it would get alone.
"""

import torch
from torch import Tensor


def positions_in(documents: Tensor) -> Tensor:
    """Return each token's position (b, s), counted from the start of its document."""
    index = torch.arange(documents.size(-1), device=documents.device)
    is_first = documents != documents.roll(1, -1)
    return index - (index * is_first).cummax(-1).values
