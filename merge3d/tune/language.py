"""A backbone's frozen language model under transformers, taking several questions at once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForImageTextToText, AutoTokenizer, DynamicCache

from merge3d.backbones.backbone import depths
from merge3d.backbones.layout import Layout
from merge3d.encoder import Merged
from merge3d.layers.linear import pack_linears
from merge3d.prompt import Prompt, own_template
from merge3d.scene import Shape

Ids = list[int]


@dataclass(frozen=True)
class Lesson:
    """Questions about one scene, with the uncompressed model's answers."""

    context: Prompt  # up to the last frame's end
    questions: list[Ids]  # the rest of each one's prompt
    answers: list[Ids]
    states: Tensor  # [all the answers' tokens, D]: the last hidden state before each

    def some(self, indices: Sequence[int]) -> "Lesson":
        states = self.states.split(list(map(len, self.answers)))
        questions, answers = ([each[i] for i in indices] for each in (self.questions, self.answers))
        return Lesson(self.context, questions, answers, torch.cat([states[i] for i in indices]))


class Language:
    def __init__(
        self, model: str, layout: Layout, device: torch.device, dtype: torch.dtype = torch.float32
    ) -> None:
        self.layout, self.device = layout, device
        self.tokenizer = AutoTokenizer.from_pretrained(model)
        self._template = own_template(model)
        whole = AutoModelForImageTextToText.from_pretrained(model, dtype=dtype).requires_grad_(
            False
        )
        self._body, self._head = (
            whole.get_decoder().to(device),
            nn.Sequential(whole.lm_head).to(device),
        )
        self.width = self._body.config.hidden_size * (1 + depths(whole.config))  # of a visual token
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
    ) -> tuple[list[Ids], Tensor]:
        branches = _Branches(self, context, merged, len(questions), DynamicCache())
        answers: list[Ids] = [[] for _ in questions]
        states: list[list[Tensor]] = [[] for _ in questions]
        pending = questions
        while any(pending):
            last = {i: rows[-1] for i, rows in enumerate(branches.extend(pending)) if len(rows)}
            tokens = self._head(torch.stack(list(last.values()))).argmax(-1).tolist()
            pending = [[] for _ in answers]
            for (i, state), token in zip(last.items(), tokens, strict=True):
                answers[i].append(token)
                states[i].append(state)
                if token not in self._stops and len(answers[i]) < max_tokens:
                    pending[i] = [token]
        return answers, torch.stack([state for own in states for state in own])

    def divergence(self, lesson: Lesson, merged: Merged) -> Tensor:
        """KL from the uncompressed model, as a mean over the tokens of its own answers."""
        pairs = list(zip(lesson.questions, lesson.answers, strict=True))
        branches = _Branches(self, lesson.context, merged, len(pairs), None)
        hidden = branches.extend([ids + answer[:-1] for ids, answer in pairs])
        rows = [rows[len(ids) - 1 :] for rows, (ids, _) in zip(hidden, pairs, strict=True)]
        theirs, ours = (
            self._head(x).float().log_softmax(-1) for x in (lesson.states, torch.cat(rows))
        )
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
        self, language: Language, context: Prompt, merged: Merged, count: int, cache: Any
    ) -> None:
        self._language, self._cache, self._tokens = language, cache, merged.tokens
        self._unread, self._next = context.keep(merged.plan.kept), [context.end] * count
        self._owner = torch.empty(0, dtype=torch.long)

    def extend(self, ids: list[Ids]) -> tuple[Tensor, ...]:
        """Each branch's new hidden states. The first call reads the context too."""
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
        hidden = body(
            inputs_embeds=rows[None],
            position_ids=(positions[:, None] if self._language._three_axes else positions[:1]).to(
                device
            ),
            attention_mask=mask[None, None].to(device),
            past_key_values=self._cache,
            use_cache=self._cache is not None,
            **extras,
        ).last_hidden_state
        return hidden[0, -len(new) :].split(lengths)
