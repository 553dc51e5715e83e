"""A sentence-transformers model, on OpenAI's embeddings API."""

from __future__ import annotations

import base64
import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from sentence_transformers import SentenceTransformer

from modelport.content import media_types
from modelport.core import payload
from modelport.core.errors import Reason, ServingError
from modelport.core.messages import Request, Response
from modelport.core.runtime import Host, LaunchConfig, Runtime
from modelport.core.spec import Signature, Traits
from modelport.runtimes.language import loading
from modelport.runtimes.language.fields import Fields, check_tokens, wrong

_MAX_INPUTS = 2048  # as at OpenAI
_CPU_TOKENS, _GPU_TOKENS = 1024, 16384  # in one call of the model, padding included
_MAX_PADDING = 0.25  # of such a call
_MAX_CHARACTERS = 100  # for each token that the model reads; more are not even tokenized
_LANGCHAIN = "With LangChain's OpenAIEmbeddings, pass `check_embedding_ctx_length=False`"


class _Item:
    """A text, or token ids."""

    vector: Any

    def __init__(self, content: Any) -> None:
        self.content = content
        self.is_text = isinstance(content, str)
        self.tokens = len(content)  # of a text, this is put right by `_count`


class _Parsed(NamedTuple):
    """One request, once it has been checked."""

    items: list[_Item]
    in_base64: bool
    truncates: bool


class EmbeddingRuntime(Runtime):
    """An embedding model, which regroups a batch's texts by length to save padding."""

    def __init__(self, launch: LaunchConfig, host: Host) -> None:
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
        self._truncates = bool(launch.extras["truncate"])

    def signature(self, trial: bool) -> Signature:
        return payload.signature(Traits(openai=("input",)))

    def run(self, requests: list[Request]) -> Sequence[Response | None]:
        responses: dict[Request, Response] = {}
        parsed: dict[Request, _Parsed] = {}
        for request in requests:
            try:
                parsed[request] = self._read(Fields(request))
            except ServingError as error:
                responses[request] = Response(error=self._host.report(error))
        self._count([item for each in parsed.values() for item in each.items if item.is_text])
        for request, each in list(parsed.items()):
            cut = (n for n, item in enumerate(each.items) if self._would_be_cut(item))
            if not each.truncates and (number := next(cut, None)) is not None:
                responses[request] = Response(error=self._host.report(self._too_long(number)))
                del parsed[request]
        items = [item for each in parsed.values() for item in each.items]
        for is_text in True, False:
            for batch in _batches([i for i in items if i.is_text == is_text], self._budget):
                for item, vector in zip(batch, self._embed([item.content for item in batch])):
                    item.vector = vector
        responses.update({r: self._write(each.items, each.in_base64) for r, each in parsed.items()})
        return [responses[request] for request in requests]

    def _read(self, fields: Fields) -> _Parsed:
        if fields.main != "input":
            raise ServingError("it gives embeddings; expected an OpenAI request with `input`")
        inputs = fields.texts_or_tokens("input", _MAX_INPUTS)
        form = fields.take("encoding_format", "float")
        if form not in ("float", "base64"):
            raise wrong("encoding_format", form, "float or base64")
        if (width := fields.take("dimensions", self._width)) != self._width:
            raise wrong("dimensions", width, f"{self._width}, the model's own")
        # The first is Text Embeddings Inference's parameter, and the second vLLM's.
        truncates = fields.flag("truncate") if "truncate" in fields.all else self._truncates
        if (limit := fields.take("truncate_prompt_tokens")) not in (None, -1, self._longest):
            raise wrong("truncate_prompt_tokens", limit, f"-1, for the model's {self._longest}")
        truncates = truncates or limit is not None
        fields.reject_unread()
        items = []
        for number, content in enumerate(inputs):
            length = self._longest * _MAX_CHARACTERS
            cut = content[:length] if isinstance(content, str) else self._own_tokens(content)
            if len(cut) < len(content) and not truncates:
                raise self._too_long(number)
            items.append(_Item(cut))
        return _Parsed(items, form == "base64", truncates)

    def _own_tokens(self, tokens: list[int]) -> list[int]:
        """As many as the model reads. Only the tokenizer's marks show that the ids are its own."""
        tokenizer, before, after = self._model.tokenizer, [], []
        if hasattr(tokenizer, "pad"):
            bare, marked = (tokenizer.encode("a", add_special_tokens=on) for on in (False, True))
            at = marked.index(bare[0])
            before, after = marked[:at], marked[at + len(bare) :]
        if not (before or after):
            raise ServingError(f"it takes only text as `input`. {_LANGCHAIN}")
        end = len(tokens) - len(after)
        if end < len(before) or (tokens[: len(before)], tokens[end:]) != (before, after):
            raise ServingError(
                f"`input` has token ids without the model's own marks, {before} at the start and "
                f"{after} at the end, so they may be another tokenizer's; send text. {_LANGCHAIN}"
            )
        check_tokens("input", tokens, len(tokenizer))
        return [*tokens[: min(end, self._longest - len(after))], *after]

    def _too_long(self, number: int) -> ServingError:
        """Return the error for a long input. Clients know it by its first words."""
        return ServingError(
            f"its maximum context length is {self._longest} tokens, but input {number} has more; "
            'split it, or have it cut with `"truncate": true` or the server\'s --auto-truncate',
            reason=Reason.CONTEXT_TOO_LONG,
        )

    def _would_be_cut(self, item: _Item) -> bool:
        """Whether a text is too long. One that fills the model's length is tokenized again."""
        if not item.is_text or item.tokens < self._longest:
            return False
        room = {"text": {"max_length": self._longest + 1}}
        batch = self._model.preprocess([item.content], prompt=self._prompt, processing_kwargs=room)
        return bool(batch["input_ids"].shape[-1] > self._longest)

    def _count(self, texts: list[_Item]) -> None:
        for at in range(0, len(texts), 256):
            some = texts[at : at + 256]
            batch = self._model.preprocess([item.content for item in some], prompt=self._prompt)
            if "attention_mask" in batch:
                counts = batch["attention_mask"].sum(1)
            else:  # a static model's tokens are in one row
                counts = batch["offsets"].diff(append=torch.tensor([len(batch["input_ids"])]))
            for item, count in zip(some, counts.tolist()):
                item.tokens = count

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
        body = {
            "object": "list",
            "data": [
                {"object": "embedding", "index": n, "embedding": shown(item.vector)}
                for n, item in enumerate(items)
            ],
            "model": self._name,
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        }
        return Response(payload.wrap(json.dumps(body).encode()), {"Content-Type": media_types.JSON})


def _batches(items: list[_Item], budget: int) -> Iterator[list[_Item]]:
    """Yield batches, longest texts first. Each ends where padding to its first wastes too much."""
    batch: list[_Item] = []
    real = 0
    for item in sorted(items, key=lambda item: -item.tokens):
        padded = batch[0].tokens * (len(batch) + 1) if batch else 0
        if padded > budget or padded - real - item.tokens > padded * _MAX_PADDING + 16:
            yield batch
            batch, real = [], 0
        batch.append(item)
        real += item.tokens
    if batch:
        yield batch
