"""Cosine similarities between two sets of tokens, a block of rows at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional as F

from merge3d.layers.linear import dot_rows

BLOCK_BYTES = 2**23
GPU_BLOCK_BYTES = 2**26


def unit(rows: Tensor) -> Tensor:
    """Unit length, in float32 at least: bfloat16 cannot tell near-ties apart."""
    return F.normalize(rows.to(torch.promote_types(rows.dtype, torch.float32)), dim=-1)


def block_rows(like: Tensor, width: int) -> int:
    """How many float32 rows of `width` make one block."""
    return max(1, (BLOCK_BYTES if like.is_cpu else GPU_BLOCK_BYTES) // (4 * width))


def cosines(vectors: Tensor, blocks: tuple[Tensor, ...], targets: Tensor) -> Iterator[Tensor]:
    """For each block of token indices, its cosine with every target: [len(block), len(targets)]."""
    columns = unit(vectors[targets])
    for block in blocks:
        yield dot_rows(unit(vectors[block]), columns)
