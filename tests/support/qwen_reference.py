"""The right answers for Qwen's models, from transformers on the same checkpoint."""

import base64
import io
import math
from typing import NamedTuple

import av
import numpy as np
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor
from transformers.video_utils import VideoMetadata

from merge3d.encoder import Encoder
from merge3d.options import Options
from tests.support import naive
from tests.support.calls import assert_logprobs, chat, tokens, user
from tests.support.samples import part


class Video(NamedTuple):
    content: bytes  # an MP4
    fps: float

    def sampled(self, processor):
        """By the processor's rule, or else 32 frames at most."""
        with av.open(io.BytesIO(self.content)) as container:
            frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
        taken = np.linspace(0, len(frames) - 1, min(32, len(frames))).astype(int).tolist()
        metadata = VideoMetadata(total_num_frames=len(frames), fps=self.fps, frames_indices=taken)
        if processor.do_sample_frames:
            metadata.frames_indices = taken = processor.sample_frames(metadata).tolist()
        return np.stack(frames)[taken], metadata


class Reference:
    """transformers' own processor, tower and language model. Only the merge's signals are ours."""

    def __init__(self, folder, **parts):
        self.folder, self.processor = folder, AutoProcessor.from_pretrained(folder)
        self.model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
        self.encoder = Encoder.load(str(folder), "cpu", **parts)

    @torch.inference_mode()
    def logprobs(self, items, answer, retention=1, deep=True, renumber=False):
        images = [Image.open(io.BytesIO(item)) for item in items if isinstance(item, bytes)]
        videos = [
            item.sampled(self.processor.video_processor)
            for item in items
            if isinstance(item, Video)
        ]
        kinds = {bytes: "image", Video: "video"}
        parts = [
            {"type": "text", "text": x} if isinstance(x, str) else {"type": kinds[type(x)]}
            for x in items
        ]
        text = self.processor.apply_chat_template(
            [{"role": "user", "content": parts}], add_generation_prompt=True
        )
        media = {"images": images or None}
        if videos:
            media |= {"videos": [v for v, _ in videos], "video_metadata": [m for _, m in videos]}
            media |= {"do_sample_frames": False, "cap_pixels_per_frame": False}
        inputs, model = self.processor(text=text, **media, return_tensors="pt"), self.model
        self.prompt = inputs.input_ids[0].tolist()
        ids = torch.cat([inputs.input_ids, torch.tensor([answer[:-1]], dtype=torch.long)], dim=1)
        types = (ids == model.config.image_token_id) + 2 * (ids == model.config.video_token_id)
        visual = types > 0
        given = {name: x for name, x in inputs.items() if "grid" in name}
        given["mm_token_type_ids"] = types.int()
        if retention == 1:
            pixels = {name: x for name, x in inputs.items() if "pixel" in name}
            return model(ids, **pixels, **given).logits[0, -len(answer) :].log_softmax(-1)

        layout = self.encoder.backbone.layout
        if videos:  # then it is the only medium
            seen = model.model.visual(inputs.pixel_values_videos, inputs.video_grid_thw)
            (file := self.folder / "clip.mp4").write_bytes(items[0].content)
            scene = self.encoder.read(file)
        else:
            seen = model.model.visual(inputs.pixel_values, inputs.image_grid_thw)
            scene = layout.scene([layout.prepare(image) for image in images])
        levels = [seen.pooler_output, *seen.get("deepstack_features", ())]
        s = self.encoder.signals(scene, Options(retention=retention))
        guides = [x.double().numpy() for x in (s.score_2d, s.key_2d, s.features_3d)]
        count = math.floor(retention * len(levels[0]))
        merges = [naive.merge3d(level.double().numpy(), *guides, count) for level in levels]
        first, *others = (torch.tensor(rows).float() for _, _, rows in merges)
        places, stays = visual[0].nonzero()[merges[0][0], 0], ~visual[0]
        rows = model.get_input_embeddings()(ids)
        rows[0, places], stays[places] = first, True
        positions = model.model.get_rope_index(ids, **given)[0][..., stays]
        more = {"visual_pos_masks": visual[:, stays], "deepstack_visual_embeds": others}
        hidden = model.model.language_model(
            inputs_embeds=rows[:, stays],
            position_ids=torch.arange(stays.sum()).expand(3, 1, -1) if renumber else positions,
            attention_mask=torch.ones(1, int(stays.sum())),
            **more if others and deep else {},
        ).last_hidden_state
        return model.lm_head(hidden[0, -len(answer) :]).log_softmax(-1)

    @torch.inference_mode()
    def with_focus(self, messages, merged, answer, retention):
        """Only the frames in the places `merged` are merged, and those together."""
        parts = [p for turn in messages if turn["role"] == "user" for p in turn["content"]]
        files = [
            base64.b64decode(p["image_url"]["url"].partition(",")[2])
            for p in parts
            if "image_url" in p
        ]
        images = [Image.open(io.BytesIO(file)) for file in files]
        template = self.processor.chat_template.replace(
            "part.type != 'image'", "part.type == 'text'"
        )
        text = self.processor.tokenizer.apply_chat_template(
            messages, chat_template=template, add_generation_prompt=True, tokenize=False
        )
        inputs, model = self.processor(text=text, images=images, return_tensors="pt"), self.model
        ids = torch.cat([inputs.input_ids, torch.tensor([answer[:-1]])], dim=1)
        visual, grids = ids == model.config.image_token_id, inputs.image_grid_thw
        seen = model.model.visual(inputs.pixel_values, grids)
        exact = torch.cat([seen.pooler_output, *seen.get("deepstack_features", ())], dim=1)
        layout, options = self.encoder.backbone.layout, Options(retention=retention)
        scene = layout.scene([layout.prepare(images[place]) for place in merged])
        result = self.encoder.merge(self.encoder.signals(scene, options), options)
        frame = torch.repeat_interleave(grids.prod(1) // 4)
        in_overview = torch.isin(frame, torch.tensor(merged))
        kept, targets = ~in_overview, in_overview.nonzero()[result.plan.kept, 0]
        kept[targets], exact[targets] = True, result.tokens
        stays, rows = ~visual[0], model.get_input_embeddings()(ids)
        first, *deep = exact[kept].split(rows.shape[2], dim=1)
        places = visual[0].nonzero()[kept, 0]
        rows[0, places], stays[places] = first, True
        given = {"mm_token_type_ids": visual.int(), "image_grid_thw": grids}
        more = {"visual_pos_masks": visual[:, stays], "deepstack_visual_embeds": deep}
        hidden = model.model.language_model(
            inputs_embeds=rows[:, stays],
            position_ids=model.model.get_rope_index(ids, **given)[0][..., stays],
            attention_mask=torch.ones(1, int(stays.sum())),
            **more if deep else {},
        ).last_hidden_state
        return model.lm_head(hidden[0, -len(answer) :]).log_softmax(-1)

    def check(self, server, items, retention=1, tolerance=1e-3, **faults):
        parts = [part(x.content, "video_url") if isinstance(x, Video) else x for x in items]
        answer = chat(server, [user(*parts)], retention=retention, method="merge3d")
        assert_logprobs(
            answer, self.logprobs(items, tokens(answer), retention, **faults), tolerance
        )
        assert retention < 1 or answer.usage.prompt_tokens == len(self.prompt)
