"""A transformer's layers, in three stages that each see fewer groups of patches than the last."""

from collections.abc import Callable, Sequence
from typing import Literal

from torch import Tensor, nn

from merge3d.layers.attention import Attention
from merge3d.layers.encoding import Encoding
from merge3d.layers.patches import SHALLOW_LAYERS, PatchGroups
from merge3d.layers.steps import Steps

MIDDLE = 0.5  # of the deep layers, how many come before groups join again
HEAD_START = 1.25  # their share of the patches, over all the deep layers' mean share

Runner = Callable[[Tensor, Attention, bool], Steps[Tensor]]
"""Runs a stage on [B, T, C]. The flag allows int8, since the result is lossy anyway."""


class Stage(nn.Module):
    """Some of transformers' layers. `arguments` follow the hidden states in each call."""

    def __init__(self, layers: Sequence[nn.Module], arguments: tuple[None, ...]) -> None:
        super().__init__()
        self.layers, self._arguments = nn.ModuleList(layers), arguments

    def run(self, x: Tensor, attention: Attention, lossy: bool = False) -> Steps[Tensor]:
        for layer in self.layers:
            x = attention.within(layer, x, *self._arguments)
            yield
        return x


class Stack:
    def __init__(
        self,
        layers: Sequence[nn.Module],
        *arguments: None,
        special: int = 0,
        runner: Callable[[Stage], Runner] = lambda stage: stage.run,
    ) -> None:
        """The first `special` tokens are no patches, and stay alone."""
        shallow = min(SHALLOW_LAYERS, len(layers) - 1)
        middle = shallow + int(MIDDLE * (len(layers) - shallow))
        parts = layers[:shallow], layers[shallow:middle], layers[middle:]
        self._stages = [runner(Stage(part, arguments)) for part in parts]
        self._special = special

    def __call__(
        self,
        x: Tensor,
        retention: float = 1,
        scored: bool | Literal["later"] = False,
        lossy: bool = False,
    ) -> Steps[Encoding]:
        """`x` is [B, T, C]. The result is per patch, whatever was grouped."""
        (shallow, middle, last), lossy = self._stages, lossy or retention < 1
        early = min(1, HEAD_START * retention)
        taper = min(1, round((retention / early - MIDDLE) / (1 - MIDDLE), 6))
        x = yield from shallow(x, Attention(), lossy)

        # A member stands for its group: a mean of raw patches is like none that was trained on.
        fine = PatchGroups(x, early, self._special)
        members = fine.typical(x)
        y = yield from middle(members, Attention(fine.size), lossy)

        coarse = PatchGroups(y, taper, self._special, fine.size)
        attention = Attention(coarse.size, observe=True)
        z = yield from last(means := coarse.pool(y), attention, lossy)
        seen = attention.encoding(z, scored).map(lambda each: fine.spread(coarse.spread(each)))
        features = fine.restore(x, members, coarse.restore(y, means, z))
        return Encoding(features, seen.key, seen.score)
