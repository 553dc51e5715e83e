"""Choose a row's next token. Each row has its own settings and its own random numbers."""

from __future__ import annotations

from typing import Any

import torch
import transformers

from modelport.runtimes.language.params import SamplingParams

_GREEDY_BELOW = 1e-5
_LIKELY_ENOUGH = 256  # tokens, as a rule; sorting them all would take longer than the model


class Sampler:
    def __init__(self, wish: SamplingParams, usual: Any, choice: int, start: int) -> None:
        """`usual` is the model's GenerationConfig, whose sampling counts if it says to sample.

        `start` is how many tokens the decoder sees before it writes any.
        """

        def setting(name: str, neutral: float, counts: bool = bool(usual.do_sample)) -> Any:
            given = getattr(wish, name), getattr(usual, name, None) if counts else None, neutral
            return next(value for value in given if value is not None)

        self._wish = wish
        self._temperature = setting("temperature", 1)
        self._top_p, self._top_k = setting("top_p", 1), setting("top_k", 0)
        self._repetition = setting("repetition_penalty", 1, counts=True)
        self._min_p = (usual.do_sample and usual.min_p) or 0
        self._constraints = _constraints(usual, start)
        self._random = torch.Generator()
        if wish.seed is None:
            self._random.seed()
        else:  # far apart, so that the next seed does not repeat this one's choices
            self._random.manual_seed((wish.seed + choice * 0x9E3779B97F4A7C15) % 2**64)

    def choose(self, logits: Any, tokens: list[int], written: int) -> int:
        """`logits` may be changed. The last `written` of the `tokens` are the model's own."""
        self._penalize(logits, tokens, written)
        if self._constraints:
            logits = self._constraints(torch.tensor([tokens]), logits[None])[0]
        if self._temperature < _GREEDY_BELOW:
            return int(logits.numpy().argmax())
        if 0 < self._top_k < len(logits):
            logits[logits < logits.topk(self._top_k).values[-1]] = -torch.inf
        chances = (logits / self._temperature).softmax(0)
        if self._top_p < 1:
            best = chances.topk(min(_LIKELY_ENOUGH, len(chances))).values
            if best.sum() < self._top_p:
                best = chances.sort(descending=True).values
            last = min(int((best.cumsum(0) < self._top_p).sum()), len(best) - 1)
            chances[chances < best[last]] = 0
        if self._min_p:
            chances[chances < self._min_p * chances.max()] = 0
        return int(torch.multinomial(chances, 1, generator=self._random))

    def _penalize(self, logits: Any, tokens: list[int], written: int) -> None:
        wish = self._wish
        if self._repetition != 1:
            seen = torch.tensor(tokens)
            own = logits[seen]
            logits[seen] = torch.where(own < 0, own * self._repetition, own / self._repetition)
        if written and (wish.presence_penalty or wish.frequency_penalty):
            seen, counts = torch.tensor(tokens[-written:]).unique(return_counts=True)
            logits[seen] -= counts * wish.frequency_penalty + wish.presence_penalty
        if wish.logit_bias:
            logits[list(wish.logit_bias)] += torch.tensor(list(wish.logit_bias.values()))


def _constraints(usual: Any, start: int) -> Any:
    """transformers' own processors, for what a GenerationConfig forbids or forces."""
    found, end = transformers.LogitsProcessorList(), usual.eos_token_id
    if usual.no_repeat_ngram_size:
        found.append(transformers.NoRepeatNGramLogitsProcessor(usual.no_repeat_ngram_size))
    if usual.bad_words_ids:
        found.append(transformers.NoBadWordsLogitsProcessor(usual.bad_words_ids, end))
    least = usual.min_length if usual.min_new_tokens is None else start + usual.min_new_tokens
    if least and end is not None:
        found.append(transformers.MinLengthLogitsProcessor(least, end))
    if (forced := usual.forced_bos_token_id) is not None:
        found.append(transformers.ForcedBOSTokenLogitsProcessor(forced))
    if usual.suppress_tokens:
        found.append(transformers.SuppressTokensLogitsProcessor(usual.suppress_tokens))
    if first := usual.begin_suppress_tokens:
        at = start + (start == 1 and forced is not None)
        found.append(transformers.SuppressTokensAtBeginLogitsProcessor(first, at))
    return found
