"""A sentence-transformers model, on OpenAI's embeddings API."""

from __future__ import annotations

import base64
import json
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from sentence_transformers import SentenceTransformer

from modelport.core import media, payload
from modelport.core.contract import Host, Launch, Runtime
from modelport.core.errors import ServingError
from modelport.core.messages import Request, Response
from modelport.core.spec import ModelSpec, Signature
from modelport.runtimes.language import loading
from modelport.runtimes.language.fields import Fields, check_tokens, wrong

_MOST_INPUTS = 2048  # as at OpenAI
_CPU_TOKENS, _GPU_TOKENS = 1024, 16384  # in one call of the model, padding included
_MOST_PADDING = 0.25  # of such a call
_MOST_CHARACTERS = 100  # for each token that the model reads; the rest is cut before tokenizing


class _Item:
    """A text, or token ids."""

    vector: Any

    def __init__(self, content: Any) -> None:
        self.content = content
        self.tokens = len(content)  # of a text, this is put right by `_count`


class EmbeddingRuntime(Runtime):
    def __init__(self, launch: Launch, host: Host) -> None:
        self._name, self._host = launch.name, host
        with loading.opening(launch, host, "a sentence-transformers model") as (device, _):
            self._model = model = SentenceTransformer(
                launch.path,
                device=str(device),
                trust_remote_code=launch.extras["trusted"],
                local_files_only=not launch.extras["trusted"],
            ).eval()
        self._budget = _CPU_TOKENS if device == "cpu" else _GPU_TOKENS
        self._longest = int(min(model.max_seq_length or 2**20, 2**20))
        self._prompt = model.prompts.get(model.default_prompt_name)
        self._width = len(model.encode("a", show_progress_bar=False))
        self._warned = False

    def signature(self, trial: bool) -> Signature:
        return payload.signature({"openai": ("input",)})

    def start(self, spec: ModelSpec) -> None:
        pass

    def run(self, requests: list[Request]) -> Sequence[Response | None]:
        responses: dict[Request, Response] = {}
        asked: dict[Request, tuple[list[_Item], bool]] = {}
        for request in requests:
            try:
                asked[request] = self._read(Fields(request))
            except ServingError as error:
                responses[request] = Response(error=self._host.report(error))
        items = [item for own, _ in asked.values() for item in own]
        texts = [item for item in items if isinstance(item.content, str)]
        self._count(texts)
        self._warn_if_cut(items)
        for group in texts, [item for item in items if not isinstance(item.content, str)]:
            for batch in _batches(group, self._budget):
                for item, vector in zip(batch, self._embed([item.content for item in batch])):
                    item.vector = vector
        responses.update({request: self._write(*own) for request, own in asked.items()})
        return [responses[request] for request in requests]

    def _read(self, fields: Fields) -> tuple[list[_Item], bool]:
        """Also whether the vectors are wanted in base64."""
        if fields.main != "input":
            raise ServingError("it gives embeddings; expected an OpenAI request with `input`")
        given = fields.texts_or_tokens("input", _MOST_INPUTS)
        form = fields.take("encoding_format", "float")
        if form not in ("float", "base64"):
            raise wrong("encoding_format", form, "float or base64")
        if (width := fields.take("dimensions", self._width)) != self._width:
            raise wrong("dimensions", width, f"{self._width}, the model's own")
        fields.refuse_the_rest()
        most = self._longest * _MOST_CHARACTERS
        contents = [x[:most] if isinstance(x, str) else self._marked(x) for x in given]
        return list(map(_Item, contents)), form == "base64"

    def _marked(self, tokens: list[int]) -> list[int]:
        """With the marks that the tokenizer puts around a text, whether they came or not."""
        tokenizer = self._model.tokenizer
        if not hasattr(tokenizer, "pad"):
            raise ServingError("it takes only text as `input`")
        check_tokens("input", tokens, len(tokenizer))
        bare, marked = (tokenizer.encode("a", add_special_tokens=on) for on in (False, True))
        at = marked.index(bare[0])
        before, after = marked[:at], marked[at + len(bare) :]
        tokens = tokens[len(before) :] if tokens[: len(before)] == before else tokens
        tokens = tokens[: -len(after)] if after and tokens[-len(after) :] == after else tokens
        return [*before, *tokens[: self._longest - len(before) - len(after)], *after]

    def _count(self, texts: list[_Item]) -> None:
        for at in range(0, len(texts), 256):
            some = texts[at : at + 256]
            found = self._model.preprocess([item.content for item in some], prompt=self._prompt)
            if "attention_mask" in found:
                counts = found["attention_mask"].sum(1)
            else:  # a static model's tokens are in one row
                counts = found["offsets"].diff(append=torch.tensor([len(found["input_ids"])]))
            for item, count in zip(some, counts.tolist()):
                item.tokens = count

    def _warn_if_cut(self, items: list[_Item]) -> None:
        if not self._warned and any(item.tokens >= self._longest for item in items):
            self._warned = True
            told = f"inputs are cut at {self._longest} tokens, as in sentence-transformers"
            self._host.log(logging.WARNING, told)

    def _embed(self, contents: list[Any]) -> Any:
        model = self._model
        if isinstance(contents[0], str):
            return model.encode(contents, batch_size=len(contents), show_progress_bar=False)
        padded = model.tokenizer.pad({"input_ids": contents}, return_tensors="pt", verbose=False)
        with torch.inference_mode():
            vectors = model(dict(padded.to(model.device)))["sentence_embedding"]
        return vectors[:, : self._width].float().cpu().numpy()

    def _write(self, items: list[_Item], packed: bool) -> Response:
        def shown(vector: Any) -> object:
            return base64.b64encode(vector.astype("<f4")).decode() if packed else vector.tolist()

        tokens = sum(item.tokens for item in items)
        answer = {
            "object": "list",
            "data": [
                {"object": "embedding", "index": n, "embedding": shown(item.vector)}
                for n, item in enumerate(items)
            ],
            "model": self._name,
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        }
        return Response(payload.wrap(json.dumps(answer).encode()), {"Content-Type": media.JSON})


def _batches(items: list[_Item], budget: int) -> Iterator[list[_Item]]:
    """The longest first. Each is padded to its first, so one ends where that wastes too much."""
    batch: list[_Item] = []
    real = 0
    for item in sorted(items, key=lambda item: -item.tokens):
        padded = batch[0].tokens * (len(batch) + 1) if batch else 0
        if padded > budget or padded - real - item.tokens > padded * _MOST_PADDING + 16:
            yield batch
            batch, real = [], 0
        batch.append(item)
        real += item.tokens
    if batch:
        yield batch
