"""The ways in which a LiteLLM config names where a prompt goes, and which of them we cannot honour.

They are those of LiteLLM 1.115. Each function returns a cause for refusing the config, or nothing.
"""

import os
import re
from collections.abc import Iterable, Mapping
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
_LIKE_A_DESTINATION = re.compile(r"api.?base|url|endpoint|host|region|credential", re.IGNORECASE)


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


def passed_over(unknown: Mapping[Any, Any]) -> str | None:
    """For a route that takes a default: a key that we do not know, and that may name another."""
    for key, value in unknown.items():
        is_url = isinstance(value, str) and value.strip().startswith(("http://", "https://"))
        if is_url or _LIKE_A_DESTINATION.search(str(key)):
            return f"`{key}` is not supported, and may name another"
    return None


def in_dotenv(names: Iterable[str], config: Path) -> str | None:
    """LiteLLM loads a `.env` file, which we do not."""
    for path in filter(Path.is_file, (Path(".env"), config.with_name(".env"))):
        text = read_text(path)
        for name in names:
            if not os.environ.get(name) and re.search(
                rf"(?m)^\s*(export\s+)?{name}\s*=\s*\S", text
            ):
                return f"{path} is not read, and sets {name}"
    return None
