"""The real SmolVLM2 weights through HTTP and the OpenAI SDK, against plain transformers."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from PIL import Image
from transformers import AutoProcessor, SmolVLMForConditionalGeneration

from examples.room import render
from merge3d.backbones import SmolVLM
from merge3d.encoder import Encoder
from merge3d.options import Options
from tests.support import naive
from tests.support.calls import assert_logprobs, chat, tokens, user

KITCHEN = Path(__file__).parents[3] / "shared/scenes/kitchen/frames"
QUESTION = "What color is the sofa?"


@pytest.fixture(scope="module")
def views(tmp_path_factory):
    return render(tmp_path_factory.mktemp("room"), views=3)


@pytest.fixture(scope="module")
def encoder():
    return Encoder.load(SmolVLM.checkpoint, "cpu")


class Reference:
    """transformers' own processor and model. Only the merge's guiding signals are ours."""

    def __init__(self, encoder, views):
        self.processor = AutoProcessor.from_pretrained(SmolVLM.checkpoint, do_image_splitting=False)
        self.model = SmolVLMForConditionalGeneration.from_pretrained(
            SmolVLM.checkpoint, dtype=torch.float32, attn_implementation="eager"
        ).requires_grad_(False)
        self.images = [Image.open(view) for view in views]
        self.pixels = self.processor.image_processor(
            [self.images], return_tensors="pt"
        ).pixel_values
        self.tower = self.model.get_image_features(self.pixels, output_attentions=True)
        self.tower.attentions = self.tower.attentions[-1:]
        self.signals = encoder.signals(encoder.read(views), Options())

    def ids(self, messages, answer):
        turns = [
            turn
            | {"content": [{"type": "image"} if "image_url" in p else p for p in turn["content"]]}
            for turn in messages
        ]
        text = self.processor.apply_chat_template(turns, add_generation_prompt=True)
        images = [self.images] if "<image>" in text else None
        return torch.tensor(self.processor(text=text, images=images).input_ids[0] + answer[:-1])

    def check(self, completion, messages, retention=1):
        answer = tokens(completion)
        ids = self.ids(messages, answer)
        rows = self.model.get_input_embeddings()(ids)
        visual = (ids == self.model.config.image_token_id).nonzero()[:, 0]
        stays = torch.ones_like(ids, dtype=torch.bool)
        if len(visual):
            s, count = self.signals, round(retention * 100) * len(visual) // 100
            signals = self.tower.pooler_output.flatten(0, 1), s.score_2d, s.key_2d, s.features_3d
            kept, _, merged = naive.merge3d(*(x.double().numpy() for x in signals), count)
            stays[visual] = False
            stays[visual[kept]] = True
            rows[visual[kept]] = torch.tensor(merged).float()
        logits = self.model(
            inputs_embeds=rows[None, stays],
            position_ids=stays.nonzero().T,
            attention_mask=torch.ones(1, int(stays.sum())),
        ).logits
        assert_logprobs(completion, logits[0, -len(answer) :].log_softmax(-1))
        assert completion.usage.prompt_tokens == int(stays.sum()) - len(answer) + 1


@pytest.fixture(scope="module")
def reference(encoder, views):
    return Reference(encoder, views)


def test_2d_scores_are_the_last_layers_attention(reference):
    patches = reference.tower.attentions[0].mean((1, 2)).view(3, 8, 4, 8, 4)
    wanted = patches.mean((2, 4)).flatten()
    torch.testing.assert_close(reference.signals.score_2d, wanted, rtol=1e-3, atol=0)


def test_retention_1_equals_an_ordinary_forward(smol, reference, views):
    messages = [user(*views, QUESTION)]
    completion = chat(smol, messages, max_tokens=8)
    answer = tokens(completion)
    output = reference.model(reference.ids(messages, answer)[None], pixel_values=reference.pixels)
    assert_logprobs(completion, output.logits[0, -len(answer) :].log_softmax(-1))
    assert "red" in completion.choices[0].message.content


@pytest.mark.parametrize("retention", [1, 0.3, 0.1])
def test_cold_then_with_prefix_hits(smol, reference, views, retention):
    """The server prefills 100 tokens at a time, so the uncompressed scene spans three chunks."""
    for question in (QUESTION, "Is there a lamp?"):
        before = smol.metrics()["vllm:prefix_cache_hits_total"]
        messages = [user("Look.", views[0], " And then: ", *views[1:], question)]
        reference.check(chat(smol, messages, retention=retention), messages, retention)
    assert smol.metrics()["vllm:prefix_cache_hits_total"] > before


def test_mixed_ratios_in_one_batch(smol, reference, views):
    messages, ratios = [user(*views, QUESTION)], [1, 0.6, 0.3, 0.1]
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda r: chat(smol, messages, cold=True, retention=r), ratios))
    for retention, completion in zip(ratios, answers, strict=True):
        reference.check(completion, messages, retention)


def test_a_later_turn_adds_frames(smol, reference, views):
    reply = {"role": "assistant", "content": [{"type": "text", "text": "A room."}]}
    messages = [user(views[0], "What is this?"), reply, user(*views[1:], QUESTION)]
    reference.check(chat(smol, messages, retention=0.3), messages, 0.3)


def test_text_only(smol, reference):
    messages = [user("What is the capital of France?")]
    reference.check(chat(smol, messages, retention=0.3), messages)


def test_encoder_retention_keeps_the_answer(smol, views):
    exact, fast = (chat(smol, [user(*views, QUESTION)], 8, encoder_retention=r) for r in (1, 0.375))
    assert "red" in fast.choices[0].message.content
    assert fast.choices[0].logprobs != exact.choices[0].logprobs


@pytest.mark.skipif(not KITCHEN.exists(), reason="the kitchen scene is not distributed")
def test_the_kitchen_cabinets_are_red_and_a_second_ratio_runs_no_encoder(smol):
    messages = [user(*sorted(KITCHEN.iterdir())[::2], "What color are the cabinets?")]
    assert "red" in chat(smol, messages, 12, retention=0.3).choices[0].message.content.lower()
    before = smol.metrics()
    chat(smol, messages, retention=0.1)
    gained = {
        name: value - before[name] for name, value in smol.metrics().items() if name in before
    }
    assert gained["merge3d_scene_cache_hits_total"] == 1
    assert gained["merge3d_stage_seconds_total:2d"] == gained["merge3d_stage_seconds_total:3d"] == 0
    assert gained["merge3d_frames_decoded_total"] == 0
