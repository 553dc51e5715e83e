"""Stream the text of a whole batch out of `generate` of transformers."""

from __future__ import annotations

from typing import Any

from transformers import TextIteratorStreamer


class TextIteratorStreamerBatch:
    """A streamer for `generate`, each of whose items has a `{"text": ...}` for every row."""

    def __init__(
        self,
        tokenizer: Any,
        batch_size: int,
        skip_prompt: bool = False,
        timeout: float | None = None,
        **decode_kwargs: Any,
    ) -> None:
        self.batch_size = batch_size
        self.streamers = [
            TextIteratorStreamer(tokenizer, skip_prompt, timeout, **decode_kwargs)
            for _ in range(batch_size)
        ]

    def put(self, value: Any) -> None:
        if len(value) != self.batch_size:
            raise ValueError(f"there are tokens for {len(value)} rows; expected {self.batch_size}")
        for streamer, row in zip(self.streamers, value.split(1)):
            streamer.put(row)

    def end(self) -> None:
        for streamer in self.streamers:
            streamer.end()

    def __iter__(self) -> TextIteratorStreamerBatch:
        return self

    def __next__(self) -> list[dict[str, str]]:
        texts = [next(streamer, None) for streamer in self.streamers]
        if None in texts:
            raise StopIteration
        return [{"text": str(text)} for text in texts]
