"""Qwen's models with random weights, saved by transformers as they are on the hub."""

import json
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.support.kit import KIT
from tests.vgllm.make_checkpoint import write_tokenizer

_TINY = json.loads((KIT / "models/tiny-v2/config.json").read_text())
_IDS = {name: value for name, value in _TINY.items() if name.endswith("_token_id")}
_TEXT = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 4}
_TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": _TINY["vocab_size"]}
_TOWER = {"hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 64}
# Width, MLP width, layers and heads of the language model; the same of the tower; its deep layers.
SIZES = {
    "2B": ((2048, 6144, 28, 16), (1024, 4096, 24, 16), [5, 11, 17]),
    "8B": ((4096, 12288, 36, 32), (1152, 4304, 27, 16), [8, 16, 24]),
}
# Our own template, which treats each kind of turn as Qwen3-VL's does. Only a first system turn is
# printed, and only users and tools show frames.
TEMPLATE = """
{%- macro said(turn, frames) %}
  {%- if turn.content is string %}{{ turn.content }}
  {%- else %}
    {%- for part in turn.content %}
      {%- if part.type == 'video' %}<|vision_start|><|video_pad|><|vision_end|>
      {%- elif part.type != 'image' %}{{ part.text }}
      {%- elif frames %}<|vision_start|><|image_pad|><|vision_end|>{% endif %}
    {%- endfor %}
  {%- endif %}
{%- endmacro %}
{%- set instructed = messages[0].role == 'system' %}
{%- if instructed or tools %}
  {{- '<|im_start|>system\\n' + (said(messages[0], false) if instructed else '') }}
  {%- if tools %}
    {{- ('\\n\\n' if instructed else '') + '<tools>\\n' }}
    {{- tools | map('tojson') | join('\\n') + '\\n</tools>' }}
  {%- endif %}
  {{- '<|im_end|>\\n' }}
{%- endif %}
{%- for turn in messages %}
  {%- if turn.role in ('user', 'assistant') %}
    {{- '<|im_start|>' + turn.role + '\\n' }}
    {%- if turn.content is string %}{{ turn.content }}
    {%- else %}
      {%- for part in turn.content %}
        {{- said({'content': [part]}, turn.role == 'user') }}
      {%- endfor %}
    {%- endif %}
    {%- for call in turn.tool_calls or () %}
      {%- set given = call.function.arguments %}
      {{- '\\n' if turn.content or not loop.first else '' }}
      {{- '<tool_call>\\n{"name": "' + call.function.name + '", "arguments": ' }}
      {{- (given if given is string else given | tojson) + '}\\n</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\\n' }}
  {%- elif turn.role == 'tool' %}
    {{- '<|im_start|>user' if loop.first or loop.previtem.role != 'tool' else '' }}
    {{- '\\n<tool_response>\\n' + said(turn, true) + '\\n</tool_response>' }}
    {{- '<|im_end|>\\n' if loop.last or loop.nextitem.role != 'tool' else '' }}
  {%- endif %}
{%- endfor %}
{{- '<|im_start|>assistant\\n' if add_generation_prompt else '' }}"""


def config_of(kind: str) -> Any:
    """`kind` is a model type, at a tiny size. Or it is one of Qwen3-VL's `SIZES`, or empty."""
    text: dict[str, Any] = _TEXT | {"max_position_embeddings": 262144, "initializer_range": 0.15}
    tower: dict[str, Any] = _TOWER | {"depth": 5, "initializer_range": 0.15}
    rope = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [6, 5, 5]}
    if kind == "qwen2_5_vl":
        tower |= {"fullatt_block_indexes": [1, 4]}
        text |= {"bos_token_id": None, "eos_token_id": None}
    elif kind.startswith("qwen3_5"):
        rope |= {
            "mrope_interleaved": True,
            "mrope_section": [3, 3, 2],
            "partial_rotary_factor": 0.5,
        }
        text |= {"head_dim": 32, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
        text |= {"linear_key_head_dim": 32, "linear_value_head_dim": 64}
    else:
        text, rope = text | {"head_dim": 32}, rope | {"mrope_interleaved": True}
        tower |= {"deepstack_visual_indexes": [1, 2, 3]}
    if kind == "empty":  # what is left is the host's work
        text |= {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
        tower |= {"depth": 1, "num_heads": 1, "deepstack_visual_indexes": [0]}
    if kind == "qwen3_5_moe":
        text["shared_expert_intermediate_size"] = 96
    if kind.endswith("moe"):
        text |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 96}
    if kind in SIZES:
        language, vision, deep = SIZES[kind]
        names = "hidden_size", "intermediate_size"
        text |= zip((*names, "num_hidden_layers", "num_attention_heads"), language, strict=True)
        text |= {"head_dim": 128, "num_key_value_heads": 8, "vocab_size": 151936}
        tower |= zip((*names, "depth", "num_heads"), vision, strict=True)
        tower |= {"deepstack_visual_indexes": deep, "out_hidden_size": language[0]}
        text["initializer_range"] = tower["initializer_range"] = 0.02
        rope["mrope_section"] = [24, 20, 20]
    return AutoConfig.for_model(
        "qwen3_vl" if kind in (*SIZES, "empty") else kind,
        text_config=text | {"rope_parameters": rope},
        vision_config=tower,
        tie_word_embeddings=kind in ("qwen3_vl", "2B"),
        **_IDS,
    )


def write_qwen(folder: Path, kind: str, template: str = TEMPLATE) -> Path:
    torch.manual_seed(0)
    config, dtype = config_of(kind), torch.bfloat16 if kind in SIZES else torch.float32
    with torch.device("meta" if kind in SIZES else "cpu"):
        model = AutoModelForImageTextToText.from_config(config, dtype=dtype)
    if kind in SIZES:  # drawing billions of numbers would take minutes
        model.to_empty(device="cpu").tie_weights()
        pool = torch.randn(2**24 + 43).mul_(0.02).to(dtype)
        for index, (name, value) in enumerate(model.named_parameters()):
            for piece in value.data.view(-1).split(len(pool) - 2**12):
                piece.copy_(
                    pool[index : index + len(piece)] + ("norm" in name and "weight" in name)
                )
    else:
        for value in (value for value in model.parameters() if value.ndim == 1):
            value.data += 0.1 * torch.randn_like(
                value
            )  # so that no bias or gain can be lost unseen
    model.save_pretrained(folder)
    write_tokenizer(folder, _IDS["bos_token_id"])
    if "<think>" in template:  # they take the places of two others
        for file in folder.glob("tokenizer*.json"):
            text = file.read_text().replace("<|fim_prefix|>", "<think>")
            file.write_text(text.replace("<|fim_middle|>", "</think>"))
    patch = config.vision_config.patch_size
    processor: dict[str, Any] = {"patch_size": patch, "temporal_patch_size": 2, "merge_size": 2}
    if kind == "qwen2_5_vl":
        processor |= {"min_pixels": 3136, "max_pixels": 12845056}
        processor |= {"processor_class": "Qwen2_5_VLProcessor"}
    else:
        processor |= {"size": {"shortest_edge": 65536, "longest_edge": 16777216}}
        processor |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
        processor |= {"processor_class": "Qwen3VLProcessor"}
    if kind != "qwen2_5_vl":  # whose one file serves for videos too
        moving = processor | {"size": {"shortest_edge": 4096, "longest_edge": 25165824}}
        moving["video_processor_type"] = "Qwen3VLVideoProcessor"
        (folder / "video_preprocessor_config.json").write_text(json.dumps(moving))
    processor["image_processor_type"] = "Qwen2VLImageProcessorFast"
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    if kind != "qwen2_5_vl":  # whose template, like the tokenizer's here, knows no tools
        (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    return folder
