"""Pass a request's headers on to its model, as parameters."""

import re
from collections.abc import Mapping

from modelport.codecs.v2.parameters import RESERVED
from modelport.core.messages import Request


def forward(pattern: re.Pattern[str], headers: Mapping[bytes, bytes], request: Request) -> None:
    """Those whose names the pattern is found in. A header wins over a parameter of its name."""
    chosen = {
        name: value.decode(errors="replace")
        for key, value in headers.items()
        if pattern.search(name := key.decode("latin-1"))
        if name not in RESERVED and not name.startswith((":", "triton_"))
    }
    request.parameters = {**(request.parameters or {}), **chosen}
