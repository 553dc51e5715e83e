"""Turn a request of OpenAI's Responses API into a chat request, and the chat's response back.

Nothing is stored, so a request has its whole conversation.
"""

import json
import time
import uuid
from collections.abc import Iterator
from typing import Any

from modelport.codecs.openai import OpenAIError
from modelport.content.body_limits import check_depth
from modelport.core.errors import clip

Json = dict[str, Any]

# These ask for nothing at these values. At any other, the model rejects them by name.
_NEUTRAL: Json = {"include": [], "truncation": "disabled", "background": False, "reasoning": {}}
_STATEFUL = ("previous_response_id", "conversation", "prompt")
_ONLY_IN_CHATS = (
    "messages",
    "n",
    "logprobs",
    "top_logprobs",
    "max_tokens",
    "max_completion_tokens",
    "response_format",
)
_ECHOED: Json = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "temperature": None,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_p": None,
}


def to_chat(body: bytes, max_depth: int) -> tuple[bytes, Json]:
    """Return the chat request, and the fields that the response repeats. Raises ServingError."""
    check_depth(body, max_depth)
    fields = {name: value for name, value in json.loads(body).items() if value is not None}
    if fields.get("top_logprobs") == 0:
        del fields["top_logprobs"]
    echoed = {name: fields.get(name, default) for name, default in _ECHOED.items()}
    for name in fields.keys() & {*_STATEFUL, *_ONLY_IN_CHATS}:
        why = "this server stores nothing; send all as `input`" if name in _STATEFUL else "omit it"
        raise OpenAIError(400, f"The parameter `{name}` is not supported: {why}", param=name)
    chat = {k: v for k, v in fields.items() if k not in _NEUTRAL or v != _NEUTRAL[k]}
    given, instructions = chat.pop("input"), chat.pop("instructions", None)
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    chat["messages"] = [{"role": "system", "content": instructions}] if instructions else []
    for number, item in enumerate(items):
        _add_item(chat["messages"], _object(f"input[{number}]", item), f"input[{number}]")
    if "max_output_tokens" in chat:
        chat["max_completion_tokens"] = chat.pop("max_output_tokens")
    if "text" in chat:
        chat["response_format"] = _response_format(_object("text", chat.pop("text")))
    if isinstance(tools := chat.get("tools"), list):
        chat["tools"] = [_function(f"tools[{n}]", tool) for n, tool in enumerate(tools)]
    if isinstance(choice := chat.get("tool_choice"), dict):
        chat["tool_choice"] = _function("tool_choice", choice)
    chat["stream_options"] = {"include_usage": True}
    return json.dumps(chat).encode(), echoed


def _object(where: str, value: object) -> Json:
    if not isinstance(value, dict):
        raise OpenAIError(400, f"`{where}` is {clip(repr(value))}; expected an object", param=where)
    return value


def _add_item(messages: list[Json], item: Json, where: str) -> None:
    kind, id = item.get("type", "message"), item.get("call_id")
    if kind == "message":
        messages.append({"role": item.get("role"), "content": _content(item.get("content"))})
    elif kind == "function_call_output":
        result = _content(item.get("output"))
        messages.append({"role": "tool", "tool_call_id": id, "content": result})
    elif kind == "function_call":
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant"})
        function = {"name": item.get("name"), "arguments": item.get("arguments")}
        call = {"id": id, "type": "function", "function": function}
        messages[-1].setdefault("tool_calls", []).append(call)
    else:
        expected = "message, function_call or function_call_output"
        message = f"`{where}` has the type `{clip(kind)}`; expected {expected}"
        raise OpenAIError(400, message, param=where)


def _content(content: Any) -> Any:
    def part_of(part: Any) -> Any:
        is_text = isinstance(part, dict) and part.get("type") in ("input_text", "output_text")
        return {"type": "text", "text": part.get("text")} if is_text else part

    return list(map(part_of, content)) if isinstance(content, list) else content


def _response_format(text: Json) -> Json:
    if text.get("verbosity") not in (None, "medium"):
        raise OpenAIError(400, "The parameter `text.verbosity` is not supported", param="text")
    form = _object("text.format", text.get("format") or {"type": "text"})
    is_schema = form.get("type") == "json_schema"
    schema = {name: value for name, value in form.items() if name != "type"}
    return {"type": "json_schema", "json_schema": schema} if is_schema else form


def _function(where: str, tool: object) -> Json:
    fields = {name: value for name, value in _object(where, tool).items() if value is not None}
    if (kind := fields.pop("type", None)) != "function":
        message = f"`{where}` has the type `{clip(kind)}`; only functions are supported"
        raise OpenAIError(400, message, param=where)
    if "name" not in fields:
        raise OpenAIError(400, f"`{where}` needs a `name` beside its `type`", param=where)
    return {"type": "function", "function": fields}


class ResponseWriter:
    """One response, which is built from a chat's. Each method returns a stream's next events."""

    def __init__(self, model: str, echoed: Json) -> None:
        self.response: Json = {
            "id": _new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "store": False,
            **echoed,
        }
        self._open: Json | None = None  # the item that is being written
        self._reason: str | None = None
        self._count = 0

    def begin(self) -> bytes:
        names = "response.created", "response.in_progress"
        return b"".join(self._event(name, response=self.response) for name in names)

    def add(self, chat: Json) -> bytes:
        """Add a chat's whole response, or a chunk of its stream."""
        if usage := chat.get("usage"):
            cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
            self.response["usage"] = {
                "input_tokens": usage["prompt_tokens"],
                "input_tokens_details": {"cached_tokens": cached},
                "output_tokens": usage["completion_tokens"],
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": usage["total_tokens"],
            }
        events: list[bytes] = []
        for choice in chat["choices"]:
            self._reason = choice["finish_reason"] or self._reason
            delta = choice.get("delta") or choice.get("message") or {}
            if text := delta.get("content"):
                events += self._add_text(text)
            for call in delta.get("tool_calls") or ():
                events += self._add_call(call)
        return b"".join(events)

    def end(self) -> bytes:
        status = "incomplete" if self._reason == "length" else "completed"
        events = [*(() if self.response["output"] else self._add_text("")), *self._close(status)]
        self.response["status"] = status
        if status == "incomplete":
            self.response["incomplete_details"] = {"reason": "max_output_tokens"}
        return b"".join([*events, self._event(f"response.{status}", response=self.response)])

    def fail(self, message: str) -> bytes:
        """OpenAI's client raises for the first event, and others look for the second."""
        error = {"code": "server_error", "message": message}
        self.response |= {"status": "failed", "error": error}
        first = self._event("error", **error, param=None, error=error)
        return first + self._event("response.failed", response=self.response)

    def _add_text(self, text: str) -> Iterator[bytes]:
        if self._open is None or self._open["type"] != "message":
            item: Json = {"id": _new_id("msg"), "type": "message", "role": "assistant"}
            yield from self._start(item | {"content": []})
            part = {"type": "output_text", "text": "", "annotations": [], "logprobs": []}
            yield self._about_item("content_part.added", content_index=0, part=part)
            self.response["output"][-1]["content"].append(part)
        self.response["output"][-1]["content"][0]["text"] += text
        yield self._about_item("output_text.delta", content_index=0, delta=text, logprobs=[])

    def _add_call(self, call: Json) -> Iterator[bytes]:
        function = call["function"]
        if call.get("id"):  # which only a call's first chunk has
            item = {"id": _new_id("fc"), "type": "function_call", "call_id": call["id"]}
            yield from self._start(item | {"name": function["name"], "arguments": ""})
        if arguments := function.get("arguments"):
            self.response["output"][-1]["arguments"] += arguments
            yield self._about_item("function_call_arguments.delta", delta=arguments)

    def _start(self, item: Json) -> Iterator[bytes]:
        yield from self._close("completed")
        self._open = item = item | {"status": "in_progress"}
        self.response["output"].append(item)
        yield self._about_item("output_item.added", item=item)

    def _close(self, status: str) -> Iterator[bytes]:
        if (item := self._open) is None:
            return
        if item["type"] == "message":
            (part,) = item["content"]
            yield self._about_item(
                "output_text.done", content_index=0, text=part["text"], logprobs=[]
            )
            yield self._about_item("content_part.done", content_index=0, part=part)
        else:
            done = {"name": item["name"], "arguments": item["arguments"]}
            yield self._about_item("function_call_arguments.done", **done)
        item["status"], self._open = status, None
        yield self._about_item("output_item.done", item=item)

    def _about_item(self, kind: str, /, **fields: object) -> bytes:
        output = self.response["output"]
        named = {} if "item" in fields else {"item_id": output[-1]["id"]}
        return self._event(f"response.{kind}", output_index=len(output) - 1, **named, **fields)

    def _event(self, kind: str, /, **fields: object) -> bytes:
        event, self._count = (
            {"type": kind, "sequence_number": self._count, **fields},
            self._count + 1,
        )
        return f"event: {kind}\ndata: {json.dumps(event, separators=(',', ':'))}\n\n".encode()


def _new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex}"
