"""Qwen's first layer, on pixels as they are: their normalisation is folded into its weights."""

from collections.abc import Sequence

from torch import Tensor, nn

from merge3d.layers.linear import dot_rows
from merge3d.scene import Shape

GREY = 128  # whole numbers from -128 to 127 are exact in bfloat16 too
GAIN = 16  # keeps the sums within float16


class PatchEmbedding:
    """The convolution spans two frames of a video. A still image stands for both."""

    def __init__(self, convolution: nn.Conv3d, mean: Sequence[float], std: Sequence[float]) -> None:
        kernel = convolution.weight.detach().float().transpose(1, 2)  # [C, time, colour, y, x]
        shift, scale = (kernel.new_tensor(each)[:, None, None] for each in (mean, std))
        bias = (kernel * (GREY / 255 - shift) / scale).flatten(1).sum(1)
        if convolution.bias is not None:
            bias += convolution.bias.detach()
        kernel = kernel / scale / GAIN
        dtype = convolution.weight.dtype
        self._patch, self._bias = kernel.shape[-1], bias.to(dtype)
        kernel = kernel.permute(0, 3, 4, 1, 2)  # as the pixels lie
        self._still = kernel.sum(3).flatten(1).to(dtype)
        self._moving = kernel.flatten(1).to(dtype)

    def __call__(self, pixels: Tensor, grid: Shape) -> Tensor:
        """[F, 3 or 6, H, W] from 0 to 255, to [F, P, C] in raster order."""
        patch, (rows, columns) = self._patch, grid
        kernel = self._still if pixels.shape[1] == 3 else self._moving
        view = pixels[:, :, : rows * patch, : columns * patch].permute(0, 2, 3, 1)
        view = view.unflatten(2, (columns, patch)).unflatten(1, (rows, patch)).transpose(2, 3)
        patches = view.contiguous().to(kernel.dtype, copy=True).sub_(GREY)
        x = dot_rows(patches.flatten(3).flatten(0, 2), kernel)
        return x.mul_(GAIN / 255).add_(self._bias).unflatten(0, (len(pixels), -1))
