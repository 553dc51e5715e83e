"""modelport on Ray Serve. Both functions are named in Serve's config; see docs/deploying.md."""

from collections.abc import Mapping
from typing import Any

from modelport.core import extras

try:
    from modelport.api.ray import calls, replica
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"{error}; {extras.command('ray')}", name=error.name) from None

__all__ = ["add_grpc_services", "app"]


def app(args: Mapping[str, Any]) -> Any:
    """The application builder. `args` has `paths`, and the options of `Server` and its `asgi`."""
    return replica.bind(args)


def add_grpc_services(servicer: object, server: Any) -> None:
    """For `grpc_servicer_functions`."""
    calls.register(server)
