"""The right answers: VG-LLM's from its authors' code, and SmolVLM2's from transformers."""

from concurrent.futures import ThreadPoolExecutor

import torch
from PIL import Image
from transformers import AutoProcessor, SmolVLMForConditionalGeneration

from merge3d.backbones import CPU_MODEL
from merge3d.options import Options
from tests.support import naive
from tests.support.calls import assert_logprobs, chat, tokens, user
from tests.support.kit import CASES, KIT, expected

SIXTEEN_BIT_LIMIT = 0.1  # of `first_token_error`. Rounding every linear layer's values gives 0.095.
AUTHORS = {"fit": "crop", "method": "merge3d"}
FIRST = ["a", "b", "c", "d", "a_merge30", "a_merge10"]  # the cases with the first frame as origin


def messages(case):
    spec, items = CASES[CASES[case].get("base_case", case)], []
    for index, frame in enumerate(spec["frames"]):
        items += [f"Frame-{index}: "] * spec["frame_labels"] + [KIT / frame]
    return [user(*items, spec["question"])]


def check(server, case, cold=False):
    retention, wanted = CASES[case].get("retention", 1), expected(case)
    completion = chat(server, messages(case), 8, cold, retention=retention, **AUTHORS)
    assert tokens(completion) == wanted["greedy_tokens"].tolist()
    assert_logprobs(completion, wanted["step_logits"].log_softmax(-1))
    assert completion.usage.prompt_tokens == len(wanted["input_ids"])


def check_together(server, cases):
    with ThreadPoolExecutor(len(cases)) as pool:
        list(pool.map(lambda case: check(server, case, cold=True), cases))


class Reference:
    """transformers' own processor and model. Only the merge's guiding signals are ours."""

    def __init__(self, encoder, views):
        self.processor = AutoProcessor.from_pretrained(CPU_MODEL, do_image_splitting=False)
        self.model = SmolVLMForConditionalGeneration.from_pretrained(
            CPU_MODEL, dtype=torch.float32, attn_implementation="eager"
        ).requires_grad_(False)
        self.images = [Image.open(view) for view in views]
        self.pixels = self.processor.image_processor(
            [self.images], return_tensors="pt"
        ).pixel_values
        self.tower = self.model.get_image_features(self.pixels, output_attentions=True)
        self.tower.attentions = self.tower.attentions[-1:]
        self.signals = encoder.signals(encoder.read(views), Options(retention=0.5))

    def ids(self, messages, answer):
        turns = [
            turn
            | {"content": [{"type": "image"} if "image_url" in p else p for p in turn["content"]]}
            for turn in messages
        ]
        text = self.processor.apply_chat_template(turns, add_generation_prompt=True)
        images = [self.images] if "<image>" in text else None
        return torch.tensor(self.processor(text=text, images=images).input_ids[0] + answer[:-1])

    def check(self, completion, messages, retention=1, tolerance=1e-3):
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
        assert_logprobs(completion, logits[0, -len(answer) :].log_softmax(-1), tolerance)
        assert completion.usage.prompt_tokens == int(stays.sum()) - len(answer) + 1


def first_token_error(server, case):
    """How far the five best first tokens' logits are off, over the logits' root mean square."""
    retention, logits = CASES[case].get("retention", 1), expected(case)["step_logits"][0]
    completion = chat(server, messages(case), 1, cold=True, retention=retention, **AUTHORS)
    tops = completion.choices[0].logprobs.content[0].top_logprobs
    wanted = logits.log_softmax(-1)[[int(top.token.removeprefix("token_id:")) for top in tops]]
    off = torch.tensor([top.logprob for top in tops]) - wanted
    return float(off.abs().max() / logits.square().mean().sqrt())
