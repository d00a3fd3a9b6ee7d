"""A backbone's frozen language model under transformers, taking several questions at once."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForImageTextToText, AutoTokenizer, DynamicCache

from merge3d.backbones import family_of
from merge3d.backbones.layout import Layout
from merge3d.encoder import Merged
from merge3d.layers.linear import pack_linears
from merge3d.prompt import Prompt, own_template
from merge3d.scene import Shape

Ids = list[int]
PROBES = 1 / 2, 5 / 8, 3 / 4, 7 / 8, 1  # the depths at which hidden states are compared


@dataclass(frozen=True)
class Lesson:
    """Questions about one scene, with the uncompressed model's answers."""

    context: Prompt  # up to the last frame's end
    questions: list[Ids]  # the rest of each one's prompt
    answers: list[Ids]
    states: list[Tensor]  # [T, probes, D]: at each one's tokens, and its answer's but the last

    def some(self, indices: Sequence[int]) -> "Lesson":
        parts: list[Any] = [self.questions, self.answers, self.states]
        return Lesson(self.context, *([each[i] for i in indices] for each in parts))


class LanguageModel:
    def __init__(
        self, model: str, layout: Layout, device: torch.device, dtype: torch.dtype = torch.float32
    ) -> None:
        self.layout, self.device = layout, device
        self.tokenizer = AutoTokenizer.from_pretrained(model)
        self._template = own_template(model)
        whole = AutoModelForImageTextToText.from_pretrained(model, dtype=dtype)
        self._body = whole.requires_grad_(False).get_decoder().to(device)
        self._head = nn.Sequential(self._body.norm, whole.lm_head).to(device)
        self._body.norm = nn.Identity()  # only the head's rows need it
        self._probed: list[Tensor] = []
        for depth in {math.ceil(share * len(self._body.layers)) for share in PROBES}:
            self._body.layers[depth - 1].register_forward_hook(
                lambda _, inputs, output: self._probed.append(output[0])
            )
        self.width = family_of(whole.config).row_width(whole.config)
        self._three_axes = "mrope_section" in self._body.config.rope_parameters
        self._stops = {self.tokenizer.eos_token_id}
        self._stops |= set(
            torch.tensor(whole.generation_config.eos_token_id or []).view(-1).tolist()
        )
        pack_linears(self._body)
        pack_linears(self._head)

    @torch.no_grad()
    def lesson(
        self, grids: Sequence[Shape], whole: Merged, questions: Sequence[str], max_tokens: int
    ) -> Lesson:
        """The greedy answers, each with its stop token."""
        context, rests = self.prompts(grids, questions)
        return Lesson(context, rests, *self.answer(context, whole, rests, max_tokens))

    def prompts(self, grids: Sequence[Shape], questions: Sequence[str]) -> tuple[Prompt, list[Ids]]:
        """What the questions' prompts share, and the rest of each."""
        prompts = [self._prompt(grids, question) for question in questions]
        first, shared = prompts[0], int(prompts[0].visual.nonzero()[-1]) + 1
        parts = first.ids[:shared], first.visual[:shared], first.positions[:, :shared]
        context = Prompt(*parts, first.end - (len(first.ids) - shared))
        return context, [prompt.ids[shared:].tolist() for prompt in prompts]

    @torch.no_grad()
    def answer(
        self, context: Prompt, merged: Merged, questions: list[Ids], max_tokens: int
    ) -> tuple[list[Ids], list[Tensor]]:
        branches = _Branches(self, context, merged, len(questions), DynamicCache())
        answers: list[Ids] = [[] for _ in questions]
        steps, pending = [], questions
        while any(pending):
            steps.append(branches.extend(pending))
            last = {i: rows[-1, -1] for i, rows in enumerate(steps[-1]) if len(rows)}
            tokens = self._head(torch.stack(list(last.values()))).argmax(-1).tolist()
            pending = [[] for _ in answers]
            for i, token in zip(last, tokens, strict=True):
                answers[i].append(token)
                if token not in self._stops and len(answers[i]) < max_tokens:
                    pending[i] = [token]
        return answers, list(map(torch.cat, zip(*steps, strict=True)))

    def divergence(self, lesson: Lesson, merged: Merged) -> Tensor:
        """The mean KL from the uncompressed model, along that model's own answers."""
        return self._divergence(lesson, self._states(lesson, merged))

    def losses(self, lesson: Lesson, merged: Merged) -> tuple[Tensor, Tensor]:
        """The KL, and the drift of the hidden states, which is a relative squared error.

        A few tokens make most of the KL. The drift learns from them all.
        """
        wanted, found = torch.cat(lesson.states), self._states(lesson, merged)
        drift = (found - wanted).float().square().sum(-1) / wanted.float().square().sum(-1)
        return self._divergence(lesson, found), drift.mean()

    def _states(self, lesson: Lesson, merged: Merged) -> Tensor:
        pairs = zip(lesson.questions, lesson.answers, strict=True)
        texts = [question + answer[:-1] for question, answer in pairs]
        return torch.cat(_Branches(self, lesson.context, merged, len(texts), None).extend(texts))

    def _divergence(self, lesson: Lesson, found: Tensor) -> Tensor:
        answering = []  # for each state, whether it predicts a token of an answer
        for question, answer in zip(lesson.questions, lesson.answers, strict=True):
            answering += [False] * (len(question) - 1) + [True] * len(answer)
        theirs = self._head(torch.cat(lesson.states)[answering, -1]).float().log_softmax(-1)
        ours = self._head(found[answering, -1]).float().log_softmax(-1)
        return (theirs.exp() * (theirs - ours)).sum(-1).mean()

    def _prompt(self, grids: Sequence[Shape], question: str) -> Prompt:
        content = [{"type": "image"}] * len(grids) + [{"type": "text", "text": question}]
        ids = self.tokenizer.apply_chat_template(
            [{"role": "user", "content": content}],
            chat_template=self._template,
            add_generation_prompt=True,
            return_dict=False,
        )
        return self.layout.expand(ids, grids, self.tokenizer)


class _Branches:
    """Continuations of one context in a single sequence, masked so that none sees another."""

    def __init__(
        self, language: LanguageModel, context: Prompt, merged: Merged, count: int, cache: Any
    ) -> None:
        self._language, self._cache, self._tokens = language, cache, merged.tokens
        self._unread, self._next = context.keep(merged.plan.kept), [context.end] * count
        self._owner = torch.empty(0, dtype=torch.long)

    def extend(self, ids: list[Ids]) -> tuple[Tensor, ...]:
        """Each branch's new states, [T, probes, D]. The first call reads the context too."""
        body, device, lengths = self._language._body, self._language.device, list(map(len, ids))
        new = torch.tensor([token for branch in ids for token in branch])
        owner = torch.repeat_interleave(torch.tensor(lengths))
        spans = [torch.arange(n) + start for n, start in zip(lengths, self._next, strict=True)]
        self._next = [n + start for n, start in zip(lengths, self._next, strict=True)]
        positions, extras = torch.cat(spans).expand(3, -1), {}
        rows = body.embed_tokens(new.to(device))
        if not (before := len(self._owner)):
            context = self._unread
            owner = torch.cat([torch.full_like(context.ids, -1), owner])
            positions = torch.cat([context.positions, positions], dim=1)
            rows = torch.cat([body.embed_tokens(context.ids.to(device)), rows])
            visual = torch.cat([context.visual, new < 0]).to(device)
            rows[visual], *deep = self._tokens.to(rows).split(rows.shape[1], dim=1)
            if deep:
                extras = {"visual_pos_masks": visual[None], "deepstack_visual_embeds": deep}
        self._owner = torch.cat([self._owner, owner])
        mask = ((self._owner == -1) | (self._owner == owner[:, None])).tril(before)
        (probed := self._language._probed).clear()
        body(
            inputs_embeds=rows[None],
            position_ids=(positions[:, None] if self._language._three_axes else positions[:1]).to(
                device
            ),
            attention_mask=mask[None, None].to(device),
            past_key_values=self._cache,
            use_cache=self._cache is not None,
            **extras,
        )
        return torch.stack([x[-len(new) :] for x in probed], dim=1).split(lengths)
