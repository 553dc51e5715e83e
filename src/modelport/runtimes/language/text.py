"""One text that a language model writes: from each step's logits to a `Choice`."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, Callable, NamedTuple

from modelport.runtimes.language import decoding
from modelport.runtimes.language.grammar import Matcher
from modelport.runtimes.language.responses import Choice, Logprob
from modelport.runtimes.language.sampling import Sampler
from modelport.runtimes.language.tokens import Detokenizer
from modelport.runtimes.language.tool_calls import CallReader

_LEAST_LOGPROB = -9999.0  # as at OpenAI, since JSON has no infinity


class Rules(NamedTuple):
    """What all of a request's texts have in common."""

    endings: Collection[int]
    grammar: Matcher | None
    may_be_free: bool  # whether the grammar holds only once a call has begun
    calls_only: bool  # whether the grammar has nothing else
    special_tokens: Mapping[int, str]  # those of calls, which are otherwise left out of a text
    top_logprobs: int | None
    bytes_of: Callable[[int], bytes]  # a token's


class Text(decoding.Row):
    """One choice of a request."""

    def __init__(
        self,
        prompt: list[int],
        limit: int,
        choice: Choice,
        sampler: Sampler,
        decoder: Detokenizer,
        rules: Rules,
        calls: CallReader | None,
    ) -> None:
        super().__init__(prompt, limit)
        self._limit, self.choice, self._sampler, self._decoder = limit, choice, sampler, decoder
        self._rules, self._calls = rules, calls
        self.cached = 0  # tokens of its prompt that came from the prefix cache
        self._matcher = None if rules.may_be_free or not rules.grammar else rules.grammar.copy()

    def write(self, logits: Any, seen: list[int]) -> None:
        """Add the next token. `seen` are the tokens that a repetition penalty counts."""
        choice, rules = self.choice, self._rules
        logprobs = None if rules.top_logprobs is None else logits.log_softmax(0)
        forbidden = self._matcher and self._matcher.forbidden()[: len(logits)]
        token = self._sampler.choose(logits, seen, choice.tokens, forbidden)
        self.tokens.append(token)
        choice.tokens += 1
        if self._matcher is not None:
            self._matcher.add(token)
        if token not in rules.endings:
            self._add(self._piece_of(token))
            if logprobs is not None:
                choice.logprobs.append(self._logprobs(logprobs, token))
        if not choice.reason and (token in rules.endings or choice.tokens == self._limit):
            self._end("stop" if token in rules.endings else "length")

    def _piece_of(self, token: int) -> str:
        if token not in self._rules.special_tokens:
            return self._decoder.add(token)
        piece = self._decoder.rest() + self._rules.special_tokens[token]
        self._decoder.follow_a_word()
        return piece

    def _add(self, piece: str) -> None:
        calls, grammar = self._calls, self._rules.grammar
        if calls is not None and grammar is not None:
            piece = calls.add(piece)
            if calls.text and self._matcher is None:
                self._matcher = grammar.after(calls.text)
                piece += "" if self._matcher else calls.give_up()
        self.choice.add(piece)

    def _end(self, reason: str) -> None:
        self._add(self._decoder.rest())
        if self._calls is not None and not self.choice.reason:
            self.choice.calls = self._calls.calls()
            is_cut_call = reason == "length" and self._matcher and self._rules.calls_only
            if not (self.choice.calls or is_cut_call):
                self.choice.add(self._calls.give_up())
        self.choice.end("tool_calls" if self.choice.calls and reason == "stop" else reason)

    def _logprobs(self, logprobs: Any, token: int) -> list[Logprob]:
        """The token's own, and then the highest. They are the model's, before any setting."""
        best = logprobs.topk(min(self._rules.top_logprobs or 0, len(logprobs))).indices.tolist()
        return [
            Logprob(self._rules.bytes_of(each), max(float(logprobs[each]), _LEAST_LOGPROB))
            for each in (token, *best)
        ]
