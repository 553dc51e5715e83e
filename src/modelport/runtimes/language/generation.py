"""A language model. Each batch is one step, so requests join and leave between tokens."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import transformers

from modelport.core import payload
from modelport.core.errors import ServingError
from modelport.core.messages import Request, Response
from modelport.core.runtime import Host, LaunchConfig, Runtime
from modelport.core.spec import ModelSpec, Signature, Traits
from modelport.runtimes.language import decoding, loading
from modelport.runtimes.language.cache_budget import CacheBudget
from modelport.runtimes.language.fields import Fields
from modelport.runtimes.language.params import SamplingParams
from modelport.runtimes.language.responses import Choice, Reply
from modelport.runtimes.language.sampling import Sampler
from modelport.runtimes.language.tokens import Detokenizer, Prompter

_PROMPT_TOKENS = 256  # that one step reads, so that a long prompt holds no stream up for long


class _Text(decoding.Row):
    """One choice of a request."""

    def __init__(
        self, prompt: list[int], most: int, choice: Choice, sampler: Sampler, speller: Detokenizer
    ) -> None:
        super().__init__(prompt, most)
        self._most, self.choice, self._sampler, self._speller = most, choice, sampler, speller

    def write(self, logits: Any, seen: list[int], endings: set[int]) -> None:
        """`seen` are the tokens that a repetition penalty counts."""
        choice = self.choice
        token = self._sampler.choose(logits, seen, choice.tokens)
        self.tokens.append(token)
        choice.tokens += 1
        if token not in endings:
            choice.add(self._speller.add(token))
        if not choice.reason and (token in endings or choice.tokens == self._most):
            choice.add(self._speller.rest())
            choice.end("stop" if token in endings else "length")
        if choice.reason:
            self.cache.clear()


class _Task:
    def __init__(self, reply: Reply, texts: list[_Text]) -> None:
        self.reply, self.texts = reply, texts
        self.error: ServingError | None = None


class GenerationRuntime(Runtime):
    def __init__(self, launch: LaunchConfig, host: Host) -> None:
        self._launch, self._host = launch, host
        trust = {"trust_remote_code": launch.extras["trusted"]}
        with loading.opening(launch, host, "a language model") as (device, dtype):
            config = transformers.AutoConfig.from_pretrained(launch.path, **trust)
            kind = "Seq2SeqLM" if config.is_encoder_decoder else "CausalLM"
            auto = getattr(transformers, f"AutoModelFor{kind}")
            self._model = model = auto.from_pretrained(launch.path, dtype=dtype, **trust).to(device)
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(launch.path, **trust)
        with torch.inference_mode():
            self._stepper, why = decoding.best_for(model)
            self._caches = CacheBudget(self._stepper, model.device, launch.memory)
        self._prompter = Prompter(self._tokenizer, model, self._caches.longest_text)
        if self._prompter.is_shortened and launch.first:
            told = f"its memory is enough for a context of {self._prompter.context} tokens"
            host.log(logging.WARNING, f"{told}; see --max-worker-memory")
        if why and launch.first:
            host.log(logging.WARNING, f"its requests take turns, and are not batched: {why}")
        own = model.generation_config.eos_token_id
        self._endings = {*(own if isinstance(own, list) else [own]), self._tokenizer.eos_token_id}
        self._slots = launch.config["max_batch_size"]
        self._tasks: dict[int, _Task] = {}  # by their requests' keys, the oldest first
        self._container: Runtime | None = None

    def signature(self, trial: bool) -> Signature:
        chats = self._tokenizer.chat_template or not self._prompter.continues
        return payload.signature(Traits(openai=("messages", "prompt") if chats else ("prompt",)))

    def start(self, spec: ModelSpec) -> None:
        pass

    def run(self, requests: list[Request]) -> Sequence[Response | None]:
        host = self._host
        self._tasks = {key: task for key, task in self._tasks.items() if host.is_open(key)}
        at_once = {r.key: self._begin(r) for r in requests if r.key not in self._tasks}
        with torch.inference_mode():
            self._step(self._work())
        return [at_once.get(request.key) or self._answer(request) for request in requests]

    def _begin(self, request: Request) -> Response | None:
        """None if it has become a task."""
        try:
            fields = _openai_fields(request)
            if fields is None:
                return self._as_container(request)
            wish = SamplingParams(fields)
            fields.refuse_the_rest()
            reply, texts = Reply(request, wish, self._launch.name), list[_Text]()
            goes_on = self._prompter.continues and not wish.chat
            for prompt, most in self._prompter.prompts(wish):
                reply.prompt_tokens += len(prompt)
                start = len(prompt) if self._prompter.continues else 1
                for n in range(wish.n):
                    sampler = Sampler(wish, self._model.generation_config, n, start)
                    speller = Detokenizer(self._tokenizer, prompt if goes_on else [])
                    texts.append(_Text(prompt, most, reply.choices[len(texts)], sampler, speller))
        except Exception as error:
            return Response(error=self._host.report(error))
        self._tasks[request.key] = _Task(reply, texts)
        return None

    def _work(self) -> list[tuple[_Task, _Text, int]]:
        work, budget = [], _PROMPT_TOKENS
        for task, text in self._admit():
            count = len(text.tokens) - text.read
            if count > 1 or not text.choice.tokens:
                if budget <= 0:
                    continue
                count = min(count, budget) if self._stepper.packs else count
                budget -= count
            work.append((task, text, count))
        return work

    def _admit(self) -> list[tuple[_Task, _Text]]:
        """The texts that have a slot and room for their caches. The others wait.

        Those that have begun come first, and free slots go to each request in turn. When the caches
        outgrow their budget the latest texts lose theirs, and are read again once there is room.
        """
        live = [
            (not (text.read or text.choice.tokens), rank, task, text)
            for task in self._tasks.values()
            for rank, text in enumerate(text for text in task.texts if not text.choice.reason)
        ]
        live.sort(key=lambda item: (item[0], not item[3].read, item[0] and item[1]))
        admitted: list[tuple[_Task, _Text]] = []
        room = self._caches.size
        for _, _, task, text in live:
            room -= self._caches.needed_for(text)
            if not admitted or (room >= 0 and len(admitted) < self._slots):
                admitted.append((task, text))
            elif text.read:
                text.forget()
            else:
                break
        return admitted

    def _step(self, work: list[tuple[_Task, _Text, int]]) -> None:
        """If the model raises, each text is tried alone, so that only the culprit fails."""
        if not work:
            return
        logits = None
        if self._stepper.packs or len(work) == 1:
            try:
                logits = self._stepper.step([(text, count) for _, text, count in work])
            except Exception as error:
                if len(work) == 1:
                    work[0][0].error = self._host.report(error)
                    return
        if logits is None:
            for item in work:
                self._step([item])
            return
        for (task, text, count), own in zip(work, logits):
            text.read += count
            try:
                if text.read == len(text.tokens):
                    text.write(own, self._stepper.own_tokens(text), self._endings)
            except Exception as error:
                task.error = self._host.report(error)

    def _answer(self, request: Request) -> Response | None:
        """A slow reader holds nobody up: its text gathers until it has room."""
        task = self._tasks[request.key]
        if task.error or task.reply.ended:
            del self._tasks[request.key]
            return Response(error=task.error) if task.error else task.reply.last()
        if self._host.has_room(request) and (piece := task.reply.piece()):
            self._host.send(request, piece)
        self._host.reschedule(request)
        if not self._host.is_open(request.key):
            del self._tasks[request.key]
        return None

    def _as_container(self, request: Request) -> Response | None:
        """A body that is not OpenAI's is answered as by SageMaker's Hugging Face container."""
        from modelport.runtimes.sagemaker.runtime import ScriptRuntime

        with self._stepper.as_usual():
            if self._container is None:
                if not self._prompter.continues:
                    raise ServingError("expected an OpenAI request, with `messages` or `prompt`")
                pipeline = transformers.pipeline(
                    "text-generation", self._model, tokenizer=self._tokenizer
                )
                launch = replace(self._launch, runtime="sagemaker_huggingface")
                self._container = ScriptRuntime(launch, self._host, pipeline)
            return self._container.run([request])[0]


def _openai_fields(request: Request) -> Fields | None:
    try:
        fields = Fields(request)
    except ServingError:
        if payload.OPENAI in (request.parameters or ()):
            raise
        return None
    if fields.main == "input":
        raise ServingError("it writes text, and gives no embeddings")
    return fields if fields.main else None
