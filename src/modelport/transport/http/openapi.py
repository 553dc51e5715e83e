"""An OpenAPI document of a route table. The text for each route is in openapi.yaml."""

import json
import re
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import modelport
from modelport.transport.auth.policy import Area
from modelport.transport.exchange import JSON, Exchange
from modelport.transport.http.router import Router

Json = dict[str, Any]


def handler(
    routes: Router, keyed: bool, is_on: Callable[[str], bool] = lambda path: True
) -> Callable[[Exchange], None]:
    @cache
    def text() -> bytes:
        return json.dumps(_document(routes, keyed, is_on)).encode()

    return lambda exchange: exchange.respond(200, text(), JSON)


def _document(routes: Router, keyed: bool, is_on: Callable[[str], bool]) -> Json:
    import yaml

    texts = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_bytes())
    paths: dict[str, Json] = {}
    for verb, pattern, area in routes.operations():
        path = re.sub(r"/\??$", "", pattern).replace("{label}", "{version}")
        if verb == "OPTIONS" or not is_on(path) or (verb == "*" and area is Area.HEALTH):
            continue  # those are a browser's, and a fork in the way to other routes
        method = "post" if verb == "*" else verb.lower()
        general = re.sub(r"^/v1|/versions/{version}|(?<={name})/{version}.*", "", path)
        about = texts["routes"][general.replace("{rest}", "{name}")]
        operation = _operation(path, method, about)
        if keyed and area is not Area.HEALTH:
            operation["security"] = [{"key": []}]
        paths.setdefault(path, {})[method] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "modelport", "version": modelport.__version__},
        "paths": dict(sorted(paths.items())),
        "components": {
            "schemas": texts["schemas"],
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }


def _operation(path: str, method: str, about: Json) -> Json:
    response: Json = {"description": "Success"}
    if "gives" in about:
        response["content"] = _content(about["gives"])
    operation = {
        "operationId": "_".join([method, *re.findall(r"[a-z0-9]+", path)]),
        "tags": [about["tag"]],
        "summary": about["summary"],
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in re.findall(r"{(\w+)}", path)
        ]
        + about.get("query", []),
        "responses": {
            "200": response,
            "default": {"description": "An error", "content": _content("Error")},
        },
    }
    if "takes" in about and method == "post":
        operation["requestBody"] = {"content": _content(about["takes"])}
    return operation


def _content(words: str) -> Json:
    """Return a body's content. Each word is a schema's name, a media type, or `any`."""
    content: Json = {}
    for word in words.split():
        if word == "any":
            content["*/*"] = {"schema": {"type": "string", "format": "binary"}}
        elif "/" in word:
            content[word] = {"schema": {"type": "string"}}
        else:
            content["application/json"] = {"schema": {"$ref": f"#/components/schemas/{word}"}}
    return content
