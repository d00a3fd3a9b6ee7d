"""SmolVLM2's language model under transformers, answering all of a scene's questions at once."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import AutoProcessor, DynamicCache, SmolVLMForConditionalGeneration

from merge3d.backbones.layout import Layout
from merge3d.encoder import Merged
from merge3d.layers.linear import pack_linears
from merge3d.prompt import Prompt
from merge3d.scene import Scene

MAX_TOKENS = 24
OPEN_QUESTIONS = (
    "Describe this room in detail.",
    "What objects are on the table?",
    "What color is the floor?",
    "What is next to the chair?",
    "How many chairs are there?",
    "What is on the wall?",
    "List the furniture.",
    "What kind of place is this?",
)


@dataclass(frozen=True)
class Context:
    """A prompt up to its last frame, after prefill."""

    cache: DynamicCache
    end: int  # the next position
    questions: list[list[int]]  # the rest of each question's prompt


class Language:
    def __init__(self, model: str, layout: Layout) -> None:
        self.layout, self.processor = layout, AutoProcessor.from_pretrained(model)
        self.tokenizer = self.processor.tokenizer
        whole = SmolVLMForConditionalGeneration.from_pretrained(model, dtype=torch.float32)
        self.stop = whole.generation_config.eos_token_id
        self.body, self.head = whole.model.text_model, torch.nn.Sequential(whole.lm_head)
        pack_linears(self.body)
        pack_linears(self.head)

    def prefill(self, merged: Merged, questions: list[str]) -> Context:
        scene = self.layout.largest_scene(1)
        scene = self.layout.largest_scene(len(merged.plan.assignment) // scene.tokens)
        prompts = [self._prompt(scene, question) for question in questions]
        shared = int(prompts[0].visual.nonzero()[-1]) + 1
        whole = prompts[0]
        prompt = Prompt(
            whole.ids[:shared], whole.visual[:shared], whole.positions[:, :shared], shared
        )
        prompt = prompt.keep(merged.plan.kept)
        rows = self.body.embed_tokens(prompt.ids)
        rows[prompt.visual] = merged.tokens.to(rows)
        cache = self.body(
            inputs_embeds=rows[None],
            position_ids=prompt.positions[:1],
            attention_mask=torch.ones(1, len(rows)),  # or gaps would read as packed sequences
            use_cache=True,
        ).past_key_values
        return Context(cache, prompt.end, [each.ids[shared:].tolist() for each in prompts])

    def generate(self, context: Context, max_tokens: int) -> list[list[int]]:
        """Greedy answers, each with its stop token."""
        branches = _Branches(self, context)
        answers: list[list[int]] = [[] for _ in context.questions]
        pending = context.questions
        while any(pending):
            hidden = branches.extend(pending)
            live = [i for i, ids in enumerate(pending) if ids]
            tokens = self.head(torch.stack([hidden[i][-1] for i in live])).argmax(-1).tolist()
            pending = [[] for _ in answers]
            for i, token in zip(live, tokens, strict=True):
                answers[i].append(token)
                if token != self.stop and len(answers[i]) < max_tokens:
                    pending[i] = [token]
        return answers

    def log_probabilities(self, context: Context, answers: list[list[int]]) -> Tensor:
        """The distribution before each token of each answer, [all tokens, vocabulary]."""
        pairs = list(zip(context.questions, answers, strict=True))
        hidden = _Branches(self, context).extend([ids + answer[:-1] for ids, answer in pairs])
        rows = [rows[len(ids) - 1 :] for rows, (ids, _) in zip(hidden, pairs, strict=True)]
        return self.head(torch.cat(rows)).log_softmax(-1)

    def _prompt(self, scene: Scene, question: str) -> Prompt:
        content = [{"type": "image"}] * len(scene.views) + [{"type": "text", "text": question}]
        text = self.tokenizer.apply_chat_template(
            [{"role": "user", "content": content}],
            chat_template=self.processor.chat_template,
            add_generation_prompt=True,
            tokenize=False,
        )
        ids = self.tokenizer.encode(text, add_special_tokens=False)
        return self.layout.expand(ids, scene.grids, self.tokenizer)


class Judge:
    """Compares merges of one scene with the uncompressed model, along that model's own answers."""

    def __init__(
        self, language: Language, whole: Merged, questions: Sequence[str] = OPEN_QUESTIONS
    ) -> None:
        self._language, self._questions = language, list(questions)
        context = language.prefill(whole, self._questions)
        self.answers = language.generate(context, MAX_TOKENS)
        self._reference = language.log_probabilities(context, self.answers)

    def prefill(self, merged: Merged) -> Context:
        return self._language.prefill(merged, self._questions)

    def divergence(self, merged: Merged | Context) -> float:
        """KL, as a mean over the answers' tokens."""
        context = merged if isinstance(merged, Context) else self.prefill(merged)
        ours = self._language.log_probabilities(context, self.answers)
        return float((self._reference.exp() * (self._reference - ours)).sum(-1).mean())


class _Branches:
    """Continuations of one context in a single sequence, masked so that none sees another."""

    def __init__(self, language: Language, context: Context) -> None:
        self._body, self._cache = language.body, copy.deepcopy(context.cache)
        self._owner = torch.full((context.cache.get_seq_length(),), -1)
        self._next = [context.end] * len(context.questions)

    def extend(self, ids: list[list[int]]) -> tuple[Tensor, ...]:
        lengths = list(map(len, ids))
        owner = torch.repeat_interleave(torch.tensor(lengths))
        positions = [torch.arange(n) + start for n, start in zip(lengths, self._next, strict=True)]
        self._next = [n + start for n, start in zip(lengths, self._next, strict=True)]
        before, self._owner = len(self._owner), torch.cat([self._owner, owner])
        mask = ((self._owner == -1) | (self._owner == owner[:, None])).tril(before)
        hidden = self._body(
            input_ids=torch.tensor([[token for branch in ids for token in branch]]),
            position_ids=torch.cat(positions)[None],
            attention_mask=mask[None, None],
            past_key_values=self._cache,
        ).last_hidden_state
        return hidden[0].split(lengths)
