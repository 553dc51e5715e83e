"""A language model. Each batch is one step, so requests join and leave between tokens."""

from __future__ import annotations

import logging
import resource
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import transformers

from modelport.core import payload
from modelport.core.errors import ServingError
from modelport.core.messages import Request, Response
from modelport.core.runtime import Host, LaunchConfig, Runtime
from modelport.core.spec import Signature, Traits
from modelport.runtimes.language import decoding, loading
from modelport.runtimes.language.fields import Fields
from modelport.runtimes.language.params import SamplingParams
from modelport.runtimes.language.responses import Choice, Reply
from modelport.runtimes.language.sampling import Sampler
from modelport.runtimes.language.tokens import Detokenizer, Prompter

_PROMPT_TOKENS = 256  # that one step reads, so that a long prompt holds no stream up for long
_TRIAL_LENGTHS = (2, 4)
_UNKNOWN_MEMORY = 8 << 30
_MAX_DEPTH = 6


class _Text(decoding.Row):
    """One choice of a request."""

    def __init__(
        self, prompt: list[int], limit: int, choice: Choice, sampler: Sampler, decoder: Detokenizer
    ) -> None:
        super().__init__(prompt, limit)
        self._limit, self.choice, self._sampler, self._decoder = limit, choice, sampler, decoder

    def write(self, logits: Any, seen: list[int], endings: set[int]) -> None:
        """Add the next token. `seen` are the tokens that a repetition penalty counts."""
        choice = self.choice
        token = self._sampler.choose(logits, seen, choice.tokens)
        self.tokens.append(token)
        choice.tokens += 1
        if token not in endings:
            choice.add(self._decoder.add(token))
        if not choice.reason and (token in endings or choice.tokens == self._limit):
            choice.add(self._decoder.rest())
            choice.end("stop" if token in endings else "length")
        if choice.reason:
            self.cache.clear()


class _Task:
    def __init__(self, reply: Reply, texts: list[_Text]) -> None:
        self.reply, self.texts = reply, texts
        self.error: ServingError | None = None


class GenerationRuntime(Runtime):
    """A language model with continuous batching, within a budget for its key-value caches."""

    def __init__(self, launch: LaunchConfig, host: Host) -> None:
        self._launch, self._host = launch, host
        trust = {"trust_remote_code": launch.extras["trusted"]}
        with loading.opening(launch, host, "a language model") as (device, dtype):
            config = transformers.AutoConfig.from_pretrained(launch.path, **trust)
            head = "Seq2SeqLM" if config.is_encoder_decoder else "CausalLM"
            auto = getattr(transformers, f"AutoModelFor{head}")
            self._model = model = auto.from_pretrained(launch.path, dtype=dtype, **trust).to(device)
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(launch.path, **trust)
        with torch.inference_mode():
            self._stepper, why = decoding.best_for(model)
            self._caches = CacheBudget(self._stepper, model.device, launch.memory)
        self._prompter = Prompter(self._tokenizer, model, self._caches.longest_text)
        if self._prompter.is_shortened and launch.first:
            note = f"its memory is enough for a context of {self._prompter.context} tokens"
            host.log(logging.WARNING, f"{note}; see --max-worker-memory")
        if why and launch.first:
            host.log(logging.WARNING, f"its requests take turns, and are not batched: {why}")
        eos = model.generation_config.eos_token_id
        self._endings = {*(eos if isinstance(eos, list) else [eos]), self._tokenizer.eos_token_id}
        self._slots = launch.config["max_batch_size"]
        self._tasks: dict[int, _Task] = {}  # by their requests' keys, the oldest first
        self._container: Runtime | None = None

    def signature(self, trial: bool) -> Signature:
        chats = self._tokenizer.chat_template or not self._prompter.continues
        return payload.signature(Traits(openai=("messages", "prompt") if chats else ("prompt",)))

    def run(self, requests: list[Request]) -> Sequence[Response | None]:
        host = self._host
        self._tasks = {key: task for key, task in self._tasks.items() if host.is_open(key)}
        at_once = {r.key: self._begin(r) for r in requests if r.key not in self._tasks}
        with torch.inference_mode():
            self._step(self._work())
        return [at_once.get(request.key) or self._respond(request) for request in requests]

    def _begin(self, request: Request) -> Response | None:
        """Make a request a task and return None, or else return its response."""
        try:
            fields = _openai_fields(request)
            if fields is None:
                return self._as_container(request)
            params = SamplingParams(fields)
            fields.reject_unread()
            reply, texts = Reply(request, params, self._launch.name), list[_Text]()
            goes_on = self._prompter.continues and not params.chat
            for prompt, limit in self._prompter.prompts(params):
                reply.prompt_tokens += len(prompt)
                start = len(prompt) if self._prompter.continues else 1
                for n in range(params.n):
                    sampler = Sampler(params, self._model.generation_config, n, start)
                    decoder = Detokenizer(self._tokenizer, prompt if goes_on else [])
                    texts.append(_Text(prompt, limit, reply.choices[len(texts)], sampler, decoder))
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
        """Run one step. If the model raises, each text is tried alone, so one alone fails."""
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
        for (task, text, count), row in zip(work, logits):
            text.read += count
            try:
                if text.read == len(text.tokens):
                    text.write(row, self._stepper.decoder_tokens(text), self._endings)
            except Exception as error:
                task.error = self._host.report(error)

    def _respond(self, request: Request) -> Response | None:
        """Send what is new. A slow reader holds nobody up: its text gathers until it has room."""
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
        """Respond to a body that is not OpenAI's as SageMaker's Hugging Face container does."""
        from modelport.runtimes.sagemaker.runtime import ScriptRuntime

        with self._stepper.unpatched():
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


class CacheBudget:
    """The memory for all key-value caches: half of what the model leaves. A trial sizes a text."""

    def __init__(self, stepper: decoding.OneByOne, device: Any, worker_memory: int) -> None:
        """`worker_memory` is what the worker may hold in all, or 0 if that is not known."""
        short, long = _TRIAL_LENGTHS
        first, second = (_measure(stepper, length) for length in _TRIAL_LENGTHS)
        self._per_token = max(1, (second - first) // (long - short))
        self._fixed = max(0, first - short * self._per_token)  # as a state-space model has it
        self.size = _free_memory(device, worker_memory or _UNKNOWN_MEMORY) // 2

    @property
    def longest_text(self) -> int:
        """The most tokens that a text may have, if it runs alone."""
        return max(0, self.size - self._fixed) // self._per_token

    def needed_for(self, row: decoding.Row) -> int:
        return self._fixed + self._per_token * row.room


def _free_memory(device: Any, worker_memory: int) -> int:
    """Return the free memory. A worker that is past its limit already may grow by a quarter."""
    if device.type == "cuda":
        return int(torch.cuda.mem_get_info(device)[0])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    held = peak if sys.platform == "darwin" else peak << 10
    return max(worker_memory - held, held // 4)


def _measure(stepper: decoding.OneByOne, length: int) -> int:
    row = decoding.Row(stepper.trial_tokens(range(10, 10 + length)))
    stepper.step([(row, length)])
    return _bytes_in(row.cache, _MAX_DEPTH)


def _bytes_in(value: Any, depth: int) -> int:
    """Return the size of the tensors in a cache, whose class differs from model to model."""
    if isinstance(value, torch.Tensor):
        return int(value.nbytes)
    named = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    inner = value if isinstance(value, (list, tuple)) else named.values()
    return sum(_bytes_in(each, depth - 1) for each in inner) if depth else 0
