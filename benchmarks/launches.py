"""What the encoders would ask of a GPU, counted on PyTorch's meta device at full size.

An operator that needs a value on the host raises an error there, so there can be none of those.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.fx.experimental import _config
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig

from merge3d.backbones import CPU_MODEL, SMOLVLM, VGLLM
from merge3d.backbones.backbone import Backbone
from merge3d.layers.steps import finish
from merge3d.layers.weights import Weights, read_checkpoint
from merge3d.markdown import table
from tests.support.kit import KIT, geometry_of, read_manifest

META = torch.device("meta")
COUNTS = "operators", "attentions", "masked attentions", "waits", "uploads"
_MOVES = "to", "_to_copy", "copy_"


class _Count(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.counts = Counter(dict.fromkeys(COUNTS, 0))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = op(*args, **kwargs or {}), op.overloadpacket.__name__
        names = (argument.name for argument in op._schema.arguments)
        given = dict(zip(names, args, strict=False)) | (kwargs or {})
        inputs, outputs = (
            [x for x in tree_leaves(values) if isinstance(x, Tensor)] for values in (given, result)
        )
        if not any(x.is_meta for x in outputs):
            return result
        is_view = any(x.untyped_storage() is outputs[0].untyped_storage() for x in inputs)
        self.counts["operators"] += op._schema.is_mutable or not is_view
        from_host = any(x.is_cpu and (x.ndim or name in _MOVES) for x in inputs)
        self.counts["waits"] += from_host and not given.get("non_blocking")
        self.counts["uploads"] += from_host
        if name == "scaled_dot_product_attention":
            self.counts["attentions"] += 1
            self.counts["masked attentions"] += given.get("attn_mask") is not None
        return result


def count(call: Callable[[], object]) -> Counter[str]:
    with torch.inference_mode(), _Count() as mode:
        call()
    return mode.counts


@patch.object(_config, "meta_nonzero_assume_all_nonzero", True)  # for SigLIP's table of positions
def backbones() -> dict[str, Backbone]:
    folder = KIT / "models/vgllm-4b"
    shapes = read_manifest(folder / "manifest.json")
    tensors = {name: torch.empty(shape, device=META) for name, shape in shapes.items()}
    smol = Weights(read_checkpoint(CPU_MODEL), META, torch.bfloat16)
    return {
        "VG-LLM": Backbone(
            VGLLM, AutoConfig.from_pretrained(folder), Weights(tensors, META, torch.bfloat16)
        ),
        "SmolVLM2": Backbone(SMOLVLM, AutoConfig.from_pretrained(CPU_MODEL), smol),
    }


def encode(backbone: Backbone, frames: int, share: float) -> None:
    pixels = torch.empty(frames, 3, *backbone.layout.largest, dtype=torch.uint8, device=META)
    finish(backbone.tower(pixels, share))
    geometry_of(backbone, pixels, share)


def main() -> None:
    rows = [
        {"one batch of 16 frames": name, "share": share}
        | count(lambda: encode(backbone, 16, share))  # noqa: B023
        for name, backbone in backbones().items()
        for share in (1, 0.625)
    ]
    print(table(rows))


if __name__ == "__main__":
    main()
