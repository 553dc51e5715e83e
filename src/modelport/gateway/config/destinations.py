"""The ways in which a LiteLLM config names where a prompt goes, and which of them we cannot honour.

They are those of LiteLLM 1.115. Each function returns a cause for rejecting the config, or nothing.
"""

import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from modelport.formats.documents import read_text

# A route, its named credential and the router's defaults must agree on these.
KEYS = ("api_base", "aws_region_name", "aws_profile_name", "aws_access_key_id", "model_id")

_ADDRESS = "is not supported; AWS_ENDPOINT_URL_SAGEMAKER_RUNTIME sets SageMaker's address"
_ACCOUNT = "is not supported, and picks the account; put it in an `aws_profile_name`'s profile"
_FOR_SAGEMAKER = {
    **dict.fromkeys(("api_base", "sagemaker_base_url", "aws_bedrock_runtime_endpoint"), _ADDRESS),
    **dict.fromkeys(("aws_role_name", "aws_web_identity_token"), _ACCOUNT),
}
_PROXY = "is not supported; name that proxy as each route's `api_base`"
_LIKE_A_DESTINATION = re.compile(
    r"api.?base|(\b|_)(base|uri)$|url|endpoint|host|region|credential.?name", re.IGNORECASE
)
_OF_A_STORE = re.compile(r"database|redis|cache_params", re.IGNORECASE)  # where no route leads
# The variables that are read for a destination, so that a config's own are not ignored.
VARIABLES = re.compile(
    r"(OPENAI|HOSTED_VLLM)_(BASE_URL|API_BASE)|AWS_(REGION|REGION_NAME|DEFAULT_REGION|ENDPOINT_URL\w*)"
)


def unsupported_for_sagemaker(params: Mapping[Any, Any]) -> str | None:
    if os.environ.get("AWS_ROLE_NAME"):
        return f"AWS_ROLE_NAME {_ACCOUNT}"
    return next((f"`{key}` {why}" for key, why in _FOR_SAGEMAKER.items() if params.get(key)), None)


def through_a_proxy(*sections: Mapping[Any, Any]) -> str | None:
    if os.environ.get("USE_LITELLM_PROXY", "").strip().lower() == "true":
        return f"USE_LITELLM_PROXY {_PROXY}"
    if any(section.get("use_litellm_proxy") for section in sections):
        return f"`use_litellm_proxy` {_PROXY}"
    return None


def settings(place: str, value: Any, seen: set[int]) -> Iterator[tuple[str, str, Any]]:
    """The place, key and value of each setting at `place` or inside it that has a value."""
    if isinstance(value, dict | list):
        if id(value) not in seen:  # YAML's aliases may repeat one, or form a cycle
            seen.add(id(value))
            for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
                step = f".{key}" if isinstance(value, dict) else f"[{key}]"
                yield from settings(f"{place}{step}".lstrip("."), inner, seen)
    elif value not in (None, "") and not isinstance(value, bool):
        yield place, re.sub(r"(\[\d+\])+$", "", place).rpartition(".")[2], value


def among_ignored(unknown: Iterable[tuple[str, Any]], variables: Mapping[str, str]) -> str | None:
    """Find an ignored setting that may name another destination than a route's default.

    `unknown` has the place and value of each. `variables` are those for `os.environ/`.
    """
    for section in unknown:
        for place, key, value in settings(*section, set()):
            if not isinstance(value, str) or _OF_A_STORE.search(place):
                continue
            text = value.strip()
            if text.startswith("os.environ/"):
                text = variables.get(text.removeprefix("os.environ/"), "").strip()
            if text.lower().startswith(("http://", "https://")) or _LIKE_A_DESTINATION.search(key):
                return f"`{place}` is not supported, and may name another"
    return None


def overridden(names: Sequence[str], configured: Collection[str]) -> str | None:
    """Check that the first of `names` that is set does not overrule the config's variables."""
    first, *rest = [name for name in names if os.environ.get(name)] or [""]
    for name in rest:
        if first not in configured and name in configured and os.environ[name] != os.environ[first]:
            return f"the inherited {first} would override `environment_variables.{name}`"
    return None


def in_dotenv(names: Iterable[str], config: Path) -> str | None:
    """Find one of `names` in a `.env` file, which LiteLLM loads and we do not."""
    for path in filter(Path.is_file, (Path(".env"), config.with_name(".env"))):
        text = read_text(path)
        for name in names:
            assignment = rf"(?m)^\s*(export\s+)?{name}\s*=\s*\S"
            if not os.environ.get(name) and re.search(assignment, text):
                return f"{path} is not read, and sets {name}"
    return None
