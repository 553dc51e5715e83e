"""Run an inference script: `model_fn` once, then its functions for each request."""

from __future__ import annotations

import contextlib
import importlib
import inspect
import logging
import os
import sys
import uuid
from collections.abc import AsyncIterator, Iterator, Sequence
from pathlib import Path
from types import FunctionType
from typing import Any, Callable

from modelport.compat import sagemaker
from modelport.compat.sagemaker.context import Headers, make_context
from modelport.compat.ts.context import RequestProcessor
from modelport.content import media_types
from modelport.core import payload
from modelport.core.errors import SetupError
from modelport.core.messages import Parameters, Request, Response
from modelport.core.runtime import Host, LaunchConfig, Runtime
from modelport.core.spec import ModelSpec, Signature, Traits
from modelport.runtimes import user_code
from modelport.runtimes.sagemaker import responses
from modelport.runtimes.sagemaker.defaults import Defaults

_DEFAULTS = {
    "sagemaker_generic": "defaults.Defaults",
    "sagemaker_sklearn": "defaults.Sklearn",
    "sagemaker_xgboost": "defaults.Xgboost",
    "sagemaker_pytorch": "pytorch.Pytorch",
    "sagemaker_huggingface": "hugging_face.HuggingFace",
}
_ARGUMENTS = {  # of each function, before the `context` that it may also take
    "pre_model_fn": ("model_dir",),
    "model_fn": ("model_dir",),
    "model_warmup_fn": ("model_dir", "model"),
    "input_fn": ("body", "content_type"),
    "predict_fn": ("data", "model"),
    "output_fn": ("prediction", "accept"),
    "transform_fn": ("model", "body", "content_type", "accept"),
    "execution_parameters_fn": (),
}
_STEPS = ("input_fn", "predict_fn", "output_fn")


class ScriptRuntime(Runtime):
    def __init__(self, launch: LaunchConfig, host: Host, model: Any = None) -> None:
        """A `model` that is open already takes the place of what `model_fn` gives."""
        self._host = host
        self._context = make_context(launch, host)
        self._begin({})
        self._writing = False  # whether the running request has come to `output_fn`
        _prepare_process(launch)
        module, _, name = _DEFAULTS[launch.runtime].partition(".")
        self._defaults: Defaults = getattr(
            importlib.import_module(f"{__package__}.{module}"), name
        )(launch)
        self._own = own = self._read_script(launch.extras["script"])
        self.runs_users_code = bool(launch.extras["script"])
        self.discloses_exceptions = self._defaults.discloses_exceptions
        if "transform_fn" in own and not own.keys().isdisjoint(_STEPS):
            raise SetupError(
                "a script with a `transform_fn` cannot also have `input_fn`, `predict_fn` or "
                "`output_fn`"
            )
        self._steps = [own.get(name) or getattr(self._defaults, name) for name in _STEPS]
        if "pre_model_fn" in own:
            own["pre_model_fn"](launch.path)
        load = own.get("model_fn", self._defaults.model_fn)
        self._model = load(launch.path) if model is None else model
        if "transform_fn" not in own and not {"input_fn", "predict_fn"} <= own.keys():
            self._defaults.loaded(self._model)
        if "model_warmup_fn" in own:
            own["model_warmup_fn"](launch.path, self._model)

    def signature(self, trial: bool) -> Signature:
        if "execution_parameters_fn" not in self._own:
            return payload.signature(Traits())
        result = self._own["execution_parameters_fn"]()
        body = responses.to_bytes(responses.unpack(result, media_types.JSON, RequestProcessor({})))
        return payload.signature(Traits(execution_parameters=media_types.read_json(body)))

    def start(self, spec: ModelSpec) -> None:
        pass

    def run(self, requests: list[Request]) -> Sequence[Response | None]:
        (request,) = requests
        state, self._writing = self._begin(request.parameters or {}), False
        try:
            body = self._transform(payload.unwrap(request.inputs), state)
            if not isinstance(body, Iterator):
                return [Response(payload.wrap(responses.to_bytes(body)), responses.head(state))]
            return [self._stream(request, body, state)]
        except (Exception, SystemExit) as error:
            found = responses.failure(error, self._defaults.error_status, self._writing)
            return [Response(error=self._host.report(found))]

    def _begin(self, given: Parameters) -> RequestProcessor:
        state = RequestProcessor(Headers({k: str(v) for k, v in given.items() if k[:1] != ":"}))
        self._context.request_processor = [state]
        self._context.request_ids = {0: str(uuid.uuid4())}
        return state

    def _transform(self, body: Any, state: RequestProcessor) -> Any:
        headers = state.request
        kind = media_types.parse(headers.get("Content-Type") or headers.get("ContentType") or "")
        is_text = kind.clean in (media_types.JSON, media_types.CSV)
        content = media_types.text(body, kind.charset) if is_text else self._defaults.binary(body)
        accept = self._accept(headers.get("Accept", ""))
        if "transform_fn" in self._own:
            result = self._own["transform_fn"](self._model, content, kind.clean, accept)
        else:
            read, predict, write = self._steps
            result = predict(read(content, kind.clean), self._model)
            self._writing = True
            if "output_fn" in self._own or not isinstance(result, (Iterator, AsyncIterator)):
                result = write(result, accept)
        return responses.unpack(result, accept, state)

    def _accept(self, header: str) -> str:
        """Scripts compare it with a type, so where it names just one, that comes in clean form."""
        ranges = media_types.accepted(header)
        if ranges in ((), ("*/*",)):
            return self._defaults.accept
        return header if "," in header else media_types.parse(header).clean

    def _stream(self, request: Request, pieces: Iterator[Any], state: RequestProcessor) -> Response:
        """Returns the final response. A caller that takes no stream gets it all in that."""
        live, head, held = payload.STREAM in (request.parameters or {}), None, []
        with contextlib.ExitStack() as stack:
            stack.callback(getattr(pieces, "close", lambda: None))
            for piece in pieces:
                data = responses.to_bytes(piece, piece=True)
                if not live:
                    held.append(data)
                elif data:
                    head = {} if head is not None else responses.head(state)
                    self._host.send(request, Response(payload.wrap(data), head, final=False))
                if self._host.cancelled(request):
                    break
        return Response(payload.wrap(b"".join(held)), responses.head(state))

    def _read_script(self, path: str) -> dict[str, Callable[..., Any]]:
        if not path:
            return {}
        module = user_code.import_file(Path(path), first=True)
        # It often was the training script too, whose pickles name its classes under `__main__`.
        for name, value in vars(module).items():
            if (
                issubclass(type(value), (type, FunctionType))
                and value.__module__ == module.__name__
            ):
                vars(sys.modules["__main__"]).setdefault(name, value)
        found = {name: getattr(module, name, None) for name in _ARGUMENTS}
        return {name: self._bind(name, f) for name, f in found.items() if f is not None}

    def _bind(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        """As in the toolkit, a function gets the context if it has one argument more."""
        usual, signature = _ARGUMENTS[name], inspect.signature(function)
        parameters = signature.parameters.values()
        positional = [
            p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
        ]
        extra = positional[len(usual) :]
        # One with a default of its own, such as `device="cpu"`, is not meant for it.
        takes = bool(extra) and (extra[0].default in (None, extra[0].empty))
        more = (self._context,) if takes else ()
        named = {
            p.name: self._context
            for p in parameters
            if p.kind == p.KEYWORD_ONLY and p.name == "context"
        }
        try:
            signature.bind(*usual, *more, **named)
        except TypeError:
            raise SetupError(
                f"`{name}` takes {signature}; expected ({', '.join(usual)}), with `context` or not"
            ) from None
        return lambda *arguments: user_code.resolve(function(*arguments, *more, **named))


def _prepare_process(launch: LaunchConfig) -> None:
    """Make it what a script finds in a container."""
    code = os.path.dirname(launch.extras["script"]) or os.path.join(launch.path, "code")
    sagemaker.provide(launch.path, code)
    os.chdir(launch.path)
    os.environ["SM_MODEL_DIR"] = launch.path
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [code, os.environ.get("PYTHONPATH")]))
    if launch.kind == "CPU":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    user_code.never_cache(Path(launch.path))
    sys.path.append(launch.path)
    logging.basicConfig(
        stream=sys.stdout, level=int(launch.extras["log_level"]), format="%(message)s"
    )
