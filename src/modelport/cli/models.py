"""`modelport models`: list, load and unload the models of a running server."""

import argparse
import re

from modelport.cli.flags import tool_flags
from modelport.core.errors import SetupError

HELP = "list, load and unload a server's models"
DESCRIPTION = "List, load and unload the models of a running v2 server."
EXAMPLES = """\
examples:
  modelport models
  modelport models load resnet
  modelport models http://models.internal:8000 unload resnet bert -H "Authorization: Bearer $KEY"

Loading and unloading need a server with --model-control-mode explicit."""
_URL = re.compile(r"\w+://.*|[^/]+:[0-9]+/?")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "modelport models [URL] [list | load | unload] [MODEL ...] [flags]"
    add = parser.add_argument
    add("paths", nargs="*", metavar="WORD", help="the URL is http://localhost:8000 by default")
    add("--json", action="store_true", help="print JSON")
    tool_flags.add_requests(parser, timeout=900)


def run(args: argparse.Namespace) -> int:
    from modelport.tools import clients, models

    words, args.paths = args.paths, []
    url = next(filter(_URL.fullmatch, words[:2]), None)
    action, *names = [word for word in words if word is not url] or ["list"]
    if action not in ("list", "load", "unload"):
        raise SetupError(f"`{action}` is no URL, and none of list, load and unload")
    if action != "list" and not names:
        raise SetupError(f"name a model to {action}")

    async def work() -> int:
        where = clients.parse_url(url or "http://localhost:8000")
        client = models.connect(where, dict(args.header), args.timeout)
        return await models.run(client, action, names, args.json)

    return tool_flags.run(args, work)
