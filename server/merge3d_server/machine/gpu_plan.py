"""The largest scene, batch and cache that fit a machine's GPUs, from a model's config alone.

These are estimates, made before anything is downloaded. An encoder measures its real need as it
starts, and the engine gets what that leaves.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from merge3d.backbones import family_of
from merge3d.backbones.layout import Layout
from merge3d.layers.graphs import FAST_GPU, GRAPH_BYTES
from merge3d.warmup import CONTEXT_BYTES, PAUSED
from merge3d_server.settings import MB

GB = 2**30
TEXT_TOKENS = 8192  # room for the conversation beside the largest scene
TOKENS_BETWEEN_FRAMES = 16
# Working memory in 16 bits, from the peaks of tensors on PyTorch's meta device. For VG-LLM 4B at
# 64 frames they add up to what an H200 measured.
TOWER_BYTES = 64  # for each patch of a batch, and each channel of the tower
VGGT_FRAME_BYTES, VGGT_FIXED_BYTES = 50 * MB, 800 * MB
DINOV2_FRAME_BYTES, DINOV2_FIXED_BYTES = 2 * MB, 500 * MB
ROW_COPIES = 3  # of a scene's rows: the tower's, the fused and the merged
VGGT_PARAMETERS, DINOV2_PARAMETERS, INDEX_PARAMETERS = 950e6, 22e6, 203e6
DETECTOR_PARAMETERS = 153e6
# vLLM's own: its CUDA context, activations, sampler and graphs. It batches more on a large card.
ENGINE_BYTES, LARGE_ENGINE_BYTES, LARGE_CARD = 2.5 * GB, 5 * GB, 70 * GB
MARGIN = 1.03  # for what the estimates miss


class Sizes(NamedTuple):
    """Each field is the setting of the same name."""

    max_frames: int
    encoder_batch: int
    encoder_cache_mb: int

    def __str__(self) -> str:
        return " ".join(f"--{name.replace('_', '-')} {n}" for name, n in self._asdict().items())


# Best first. Fewer frames change answers, so the batch and the cache give way before them.
CHOICES = [
    Sizes(64, 32, 2048),
    Sizes(64, 16, 2048),
    Sizes(64, 8, 1024),
    Sizes(48, 8, 1024),
    Sizes(32, 8, 1024),
    Sizes(32, 4, 512),
    Sizes(16, 4, 512),
    Sizes(8, 2, 256),
]


@dataclass(frozen=True)
class Card:
    nbytes: float
    engine: bool = True  # whether it holds the language model, or a part of it
    encoders: int = 1


@dataclass(frozen=True)
class Deployment:
    """A model, and the flags that decide how much memory it takes."""

    config: Any
    layout: Layout
    vggt: bool
    indexes: bool = False  # whether it has an index model, which is taken to be the default's size
    detects: bool = False  # and likewise a detector
    value_bytes: int = 2
    weight_bits: int | None = None  # of a quantised language model
    offloaded_bytes: float = 0  # of each card's weights, what stays in host memory
    shards: int = 1  # cards that share one language model
    utilization: float = 0.92
    max_model_len: int | None = None
    kv_value_bytes: int | None = None
    kv_cache_bytes: int | None = None

    def choose(self, cards: Sequence[Card], given: dict[str, int], least_frames: int = 1) -> Sizes:
        """The best plan with the `given` settings. If all three are given, they are trusted."""
        plans = [p._replace(max_frames=max(p.max_frames, least_frames)) for p in CHOICES]
        plans = [plan._replace(**given) for plan in plans]
        for plan in plans:
            if len(given) == len(plan) or self.fits(plan, cards):
                return plan
        raise ValueError(self._advice(cards, plans[-1]))

    def fits(self, plan: Sizes, cards: Sequence[Card]) -> bool:
        return all(self.card_bytes(plan, card, cards) <= card.nbytes for card in cards)

    def card_bytes(self, plan: Sizes, card: Card, cards: Sequence[Card]) -> float:
        """How large this card has to be."""
        cache = plan.encoder_cache_mb * MB / max(1, sum(each.encoders for each in cards))
        graphs = GRAPH_BYTES if card.nbytes >= FAST_GPU else 0
        needed = card.encoders * (self.encoder_bytes(plan) + cache + graphs)
        if not card.engine:
            return needed * MARGIN
        own = LARGE_ENGINE_BYTES if card.nbytes >= LARGE_CARD else ENGINE_BYTES
        return MARGIN * (needed + own + self._language_bytes(plan)) / self.utilization

    def encoder_bytes(self, plan: Sizes) -> float:
        """What one encoder sets aside, beside its cache."""
        tower = self.config.vision_config
        patches = math.prod(self.layout.largest) // tower.patch_size**2
        batch = min(plan.encoder_batch, plan.max_frames)
        working: float = batch * patches * tower.hidden_size * TOWER_BYTES
        working += ROW_COPIES * rows_bytes(self.config, self.layout, plan.max_frames, 2)
        if self.vggt:
            working += VGGT_FIXED_BYTES + plan.max_frames * VGGT_FRAME_BYTES
        else:
            working += DINOV2_FIXED_BYTES + plan.max_frames * DINOV2_FRAME_BYTES
        geometry = VGGT_PARAMETERS if self.vggt else DINOV2_PARAMETERS
        parameters = _tower_parameters(self.config) + geometry + self.indexes * INDEX_PARAMETERS
        parameters += self.detects * DETECTOR_PARAMETERS
        return CONTEXT_BYTES + self.value_bytes * (parameters + (1 + PAUSED) * working / 2)

    def _language_bytes(self, plan: Sizes) -> float:
        """On one card: the weights, and the keys, values and rows of one request of full length."""
        embeddings, layers = language_parameters(self.config)
        weight_bytes = self.weight_bits / 8 if self.weight_bits else self.value_bytes
        weights = (embeddings * self.value_bytes + layers * weight_bytes) / self.shards
        tokens = context_length(self.config, self.layout, plan.max_frames)
        if self.max_model_len and self.max_model_len > 0:  # -1 asks vLLM for what fits
            tokens = self.max_model_len
        kv_values = tokens * kv_values_per_token(self.config) / self.shards
        kv_cache = self.kv_cache_bytes or kv_values * (self.kv_value_bytes or self.value_bytes)
        rows = 2 * tokens * family_of(self.config).row_width(self.config) * self.value_bytes
        return max(0, weights - self.offloaded_bytes) + kv_cache + rows

    def _advice(self, cards: Sequence[Card], least: Sizes) -> str:
        card = max(cards, key=lambda each: self.card_bytes(least, each, cards) / each.nbytes)
        needed = math.ceil(self.card_bytes(least, card, cards) / GB)
        ways = [f"a card of {needed} GB or more"]
        if smaller := next((plan for plan in CHOICES if self.fits(plan, cards)), None):
            ways.append(str(smaller))
        if not self.weight_bits and replace(self, weight_bits=8).fits(least, cards):
            ways.append("--quantization fp8")
        apart = [replace(card, encoders=0), replace(card, engine=False, encoders=1)]
        if len(cards) == 1 and self.fits(least, apart):
            ways.append("a second card for the encoders, with --encoder-devices cuda:1")
        for shards in 2, 4, 8:
            spread = [replace(card, engine=True), replace(card, engine=True, encoders=0)]
            if shards > self.shards and replace(self, shards=shards).fits(least, spread):
                ways.append(f"{shards} such cards, with --tensor-parallel-size {shards}")
                break
        return (
            f"this model does not fit a GPU of {card.nbytes / GB:.0f} GB, even with {least}. "
            f"What would: {'; '.join(ways)}; or a smaller model. This is an estimate: "
            "to try anyway, pass those three flags"
        )


def context_length(config: Any, layout: Layout, frames: int) -> int:
    """The default: the largest scene and a conversation, within the model's positions."""
    tokens = frames * (layout.most_tokens + TOKENS_BETWEEN_FRAMES) + TEXT_TOKENS
    return min(tokens, config.get_text_config().max_position_embeddings)


def rows_bytes(config: Any, layout: Layout, frames: int, value_bytes: int) -> int:
    """Of the largest scene of so many frames, with nothing merged."""
    return frames * layout.most_tokens * family_of(config).row_width(config) * value_bytes


def kv_values_per_token(config: Any) -> int:
    """A recurrent layer counts as any other: its states, kept for many prompts, take that room."""
    text = config.get_text_config()
    return 2 * text.num_hidden_layers * text.num_key_value_heads * _head_width(text)


def language_parameters(config: Any) -> tuple[int, int]:
    """Those of the embeddings, which are never quantised, and those of the layers."""
    text = config.get_text_config()
    embeddings = text.vocab_size * text.hidden_size * (1 if config.tie_word_embeddings else 2)
    attention = 2 * (text.num_attention_heads + text.num_key_value_heads) * _head_width(text)
    experts = getattr(text, "num_experts", 0)
    mlp = 3 * (experts * text.moe_intermediate_size if experts else text.intermediate_size)
    return embeddings, text.num_hidden_layers * text.hidden_size * (attention + mlp)


def weight_bits(config: Any, quantization: str | None) -> int | None:
    """Of a quantised checkpoint, or of one that vLLM's flag quantises as it loads."""
    stated = getattr(config, "quantization_config", None) or {}
    groups = [group.get("weights") or {} for group in stated.get("config_groups", {}).values()]
    bits = stated.get("bits") or max((group.get("num_bits", 0) for group in groups), default=0)
    method = stated.get("quant_method") or quantization
    if bits or not method:
        return bits or None
    return 8 if "8" in method or stated.get("load_in_8bit") else 4


def _tower_parameters(config: Any) -> int:
    family, tower = family_of(config), config.vision_config
    layers = getattr(tower, "depth", None) or tower.num_hidden_layers
    matrices = 3 if tower.hidden_act == "silu" else 2
    layer = tower.hidden_size * (4 * tower.hidden_size + matrices * tower.intermediate_size)
    token = 4 * tower.hidden_size
    projectors = token * (token * (1 + family.deep_rows(config)) + family.row_width(config))
    return layers * layer + projectors


def _head_width(text: Any) -> int:
    return getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
