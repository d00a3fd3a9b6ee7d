"""Qwen3.5's linear attention in float32. vLLM's CPU kernels take only bfloat16.

The layer, its weights and its cache are vLLM's, and the recurrence is transformers'.
"""

from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers.models.qwen3_5.modeling_qwen3_5 import (
    torch_chunk_gated_delta_rule,
    torch_recurrent_gated_delta_rule,
)

from merge3d_server.adapters.engine import get_forward_context, is_conv_state_dim_first


def use_float32_kernels(model: Any) -> None:
    for layer in model.modules():
        if hasattr(layer, "in_proj_qkvz"):
            layer._forward_method = partial(_forward, layer)


def _forward(layer: Any, hidden_states: Tensor) -> Tensor:
    values, heads = layer.value_dim // layer.tp_size, layer.num_v_heads // layer.tp_size
    projected = layer.in_proj_qkvz(hidden_states)[0]
    qkv, gate = projected[:, :-values], projected[:, -values:].unflatten(1, (heads, -1))
    beta, rate = layer.in_proj_ba(hidden_states)[0].chunk(2, dim=1)
    decay = -layer.A_log.exp() * F.softplus(rate + layer.dt_bias)
    mixed = torch.zeros_like(gate)
    if step := (get_forward_context().attn_metadata or {}).get(layer.prefix):
        slots = step.non_spec_state_indices_tensor.tolist()
        known = step.has_initial_state  # None if every sequence is decoding
        for place, (start, stop) in enumerate(pairwise(step.non_spec_query_start_loc.tolist())):
            if stop > start:
                own = (each[start:stop] for each in (qkv, decay, beta.sigmoid()))
                is_new = place >= step.num_decodes and not known[place]
                mixed[start:stop] = _advance(layer, slots[place], is_new, *own)
    return layer._output_projection(mixed, gate)


def _advance(
    layer: Any, slot: int, is_new: bool, qkv: Tensor, decay: Tensor, beta: Tensor
) -> Tensor:
    """One sequence's next tokens. Its two states in the cache move on."""
    recent, memory = (cache[slot] for cache in layer.kv_cache)
    recent = recent if is_conv_state_dim_first() else recent.T
    if is_new:
        recent.zero_()
        memory.zero_()
    window = torch.cat([recent, qkv.T], dim=1)
    recent.copy_(window[:, -recent.shape[1] :])
    convolution = layer.conv1d
    qkv = F.silu(F.conv1d(window, convolution.weight, convolution.bias, groups=len(window))).T

    keys = layer.key_dim // layer.tp_size
    q, k, v = qkv[None].tensor_split([keys, 2 * keys], dim=2)
    group = layer.num_v_heads // layer.num_k_heads
    q, k = (x.unflatten(2, (-1, layer.head_k_dim)).repeat_interleave(group, 2) for x in (q, k))
    rule = torch_recurrent_gated_delta_rule if len(qkv) == 1 else torch_chunk_gated_delta_rule
    mixed, after = rule(
        q,
        k,
        v.unflatten(2, (-1, layer.head_v_dim)),
        g=decay[None],
        beta=beta[None],
        initial_state=memory.mT[None],
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    memory.copy_(after[0].mT)
    return mixed[0]
