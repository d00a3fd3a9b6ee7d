"""VGGT's first stage is DINOv2 with registers: transformers' model, under the authors' names."""

import re

import torch
from torch import Tensor
from transformers import Dinov2WithRegistersConfig, Dinov2WithRegistersModel

from merge3d.geometry.aggregator import PATCH, SPECIAL, VGGTConfig
from merge3d.layers.attention import IMPLEMENTATION
from merge3d.layers.weights import Weights

# transformers' name (before and after 5.19's renaming) to the checkpoint's.
_NAMES = {
    r"embeddings\.position_embeddings": "pos_embed",
    r"embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"embeddings\.": "",
    r"encoder\.layer": "blocks",
    r"attention\.(output\.dense|o_proj)": "attn.proj",
    r"layer_scale(\d)\.lambda1": r"ls\1.gamma",
    r"layernorm": "norm",
}
_QKV = re.compile(r"attention\.(?:attention\.)?([qkv])(?:uery|ey|alue|_proj)")


def load_dino(
    config: VGGTConfig, side: int, weights: Weights, prefix: str
) -> Dinov2WithRegistersModel:
    dino = Dinov2WithRegistersConfig(
        hidden_size=config.embed_dim,
        num_hidden_layers=config.patch_embed_depth,
        num_attention_heads=config.num_heads,
        image_size=side,
        patch_size=PATCH,
        num_register_tokens=SPECIAL - 1,
        layer_norm_eps=1e-6,
        attn_implementation=IMPLEMENTATION,
    )

    def find(name: str) -> Tensor:
        if name.endswith("mask_token"):  # for training only
            return torch.zeros(1, config.embed_dim, device=weights.device, dtype=weights.dtype)
        for theirs, ours in _NAMES.items():
            name = re.sub(theirs, ours, name)
        if part := _QKV.search(name):
            return weights.take(prefix + _QKV.sub("attn.qkv", name)).chunk(3)["qkv".index(part[1])]
        return weights.take(prefix + name)

    return weights.build(lambda: Dinov2WithRegistersModel(dino), find)
