"""Between v2 tensors and the v2 JSON that an archive behind KServe's wrapper reads and writes."""

import base64
import json
from collections.abc import Callable
from typing import Any

from modelport.codecs.v2 import json_data
from modelport.content import media_types
from modelport.core import payload
from modelport.core.errors import Code, ServingError, clip
from modelport.core.messages import Request, Response
from modelport.core.spec import ModelSpec
from modelport.core.tensor import DTYPES, Tensor, unpack_strings
from modelport.engine.scheduling.job import Deliver, JobHandle
from modelport.engine.scheduling.model import Servable
from modelport.protocols.common.lookup import Lookup


class _AsJson:
    """A Servable that takes and gives tensors."""

    def __init__(self, model: Servable, text: Callable[[bytes], str]) -> None:
        self.spec = model.spec
        self._model = model
        self._text = text

    def submit(self, request: Request, deliver: Deliver) -> JobHandle:
        inputs, parameters = b",".join(map(self._input, request.inputs)), request.parameters or {}
        about = json.dumps({"id": request.id, "parameters": parameters})
        body = b'%b,"inputs":[%b]}' % (about[:-1].encode(), inputs)
        sequence = {k: v for k, v in parameters.items() if k.startswith("sequence_")}
        inner = Request(payload.wrap(body), "", {"Content-Type": media_types.JSON, **sequence})
        inner.deadline, inner.trace_context = request.deadline, request.trace_context
        wanted, spec = request.outputs, self.spec
        return self._model.submit(inner, lambda response: deliver(_outputs(response, wanted, spec)))

    def _input(self, tensor: Tensor) -> bytes:
        head = {"name": tensor.name, "datatype": tensor.datatype, "shape": tensor.shape}
        if tensor.datatype == "BYTES":
            data = json.dumps([self._text(item) for item in unpack_strings(tensor.data)]).encode()
        else:
            data = json_data.encode(tensor)
        return b'%b,"data":%b}' % (json.dumps(head)[:-1].encode(), data)


def target(lookup: Lookup, name: str, version: str | None, over_grpc: bool) -> Servable:
    """Return a model that takes tensors. As behind KServe's wrapper, gRPC's bytes become base64."""
    model = lookup.model(name, version)
    return _AsJson(model, _base64 if over_grpc else _text) if model.spec.payload else model


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _text(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return _base64(data)


def _outputs(response: Response, wanted: tuple[str, ...], spec: ModelSpec) -> Response:
    if response.error is not None:
        return response
    try:
        outputs = json.loads(bytes(payload.unwrap(response.outputs or [])))["outputs"]
        tensors = list(map(_tensor, outputs))
    except (ServingError, ValueError, LookupError, TypeError, RecursionError) as error:
        message = f"its output is no v2 response ({clip(error, 200)}); see `service_envelope`"
        return Response(error=ServingError(message, Code.INTERNAL).about(spec.name))
    return Response([t for t in tensors if t.name in wanted] or tensors)


def _tensor(fields: dict[str, Any]) -> Tensor:
    name, datatype, data = str(fields["name"]), fields["datatype"], fields["data"]
    if datatype not in DTYPES:
        raise ValueError(f"there is no datatype {datatype}")
    if datatype == "BYTES":
        data = [x if isinstance(x, str) else json.dumps(x) for x in json_data.flatten(data)]
    shape = tuple(map(int, fields["shape"]))
    return Tensor(name, datatype, shape, json_data.decode(name, datatype, shape, data))
