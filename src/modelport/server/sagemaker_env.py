"""Read SageMaker's environment variables. An empty one is unset. Each raises SetupError."""

import os
import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from modelport.codecs.xgboost_responses import SELECTABLE
from modelport.core import units
from modelport.core.errors import SetupError, clip, listing
from modelport.formats.ml_root import root
from modelport.formats.script_options import FRAMEWORKS, ScriptOptions, Submitted
from modelport.protocols.sagemaker.endpoint import Endpoint
from modelport.server.settings import Settings

_LEVELS = {"DEBUG": 10, "INFO": 20, "WARN": 30, "WARNING": 30, "ERROR": 40, "CRITICAL": 50}
_INFERENCE_TYPES = ("infer", "generate", "generate_stream")


class Hosting(NamedTuple):
    """What SageMaker's variables, and running as its container, add to a server's settings."""

    endpoint: Endpoint
    script: ScriptOptions
    artifact: Path | None  # /opt/ml/model, in a container with one model

    def default_model(self, hosted: list[str], names: Collection[str], on_demand: bool) -> str:
        """Return the model behind /invocations, or "". `hosted` are the artifact's models."""
        named, variable = self.endpoint.default_model, "SAGEMAKER_TRITON_DEFAULT_MODEL_NAME"
        if self.endpoint.multi_model:
            return ""
        if named and hosted and named not in names:
            raise SetupError(f"{variable} is `{named}`; the models are {listing(hosted)}")
        if named or on_demand:
            return named
        if len(hosted) > 1:
            raise SetupError(
                f"there are {listing(hosted)}; set {variable} to the one that responds"
            )
        return next(iter(hosted or names)) if len(hosted or names) == 1 else ""


def read(settings: Settings, is_container: bool = False) -> Hosting:
    """Read the variables. In a container, --model-name picks the model behind /invocations."""
    endpoint = _endpoint()
    if is_container and settings.model_name:
        endpoint = replace(endpoint, default_model=settings.model_name)
    is_single = is_container and not endpoint.multi_model
    script = _script(is_single and not settings.on_demand, settings.trust_remote_code)
    return Hosting(endpoint, script, endpoint.root / "model" if is_single else None)


def _endpoint() -> Endpoint:
    multi_model = switch("SAGEMAKER_MULTI_MODEL")
    ping_modes = ("SAGEMAKER_TRITON_OVERRIDE_PING_MODE", "SAGEMAKER_TRITON_PING_MODE")
    selected = tuple(filter(None, re.split(r"[ ,]", text("SAGEMAKER_INFERENCE_OUTPUT").lower())))
    if unknown := set(selected) - set(SELECTABLE):
        raise SetupError(
            f"SAGEMAKER_INFERENCE_OUTPUT has {listing(sorted(unknown))}; "
            f"expected some of {listing(SELECTABLE)}"
        )
    payload = number("SAGEMAKER_MAX_PAYLOAD_IN_MB")
    return Endpoint(
        root=root(),
        multi_model=multi_model,
        default_model=text("SAGEMAKER_TRITON_DEFAULT_MODEL_NAME"),
        ping_mode=_choice(ping_modes, ("ready", "live")) or ("live" if multi_model else "ready"),
        inference_type=_choice(("SAGEMAKER_TRITON_INFERENCE_TYPE",), _INFERENCE_TYPES) or "infer",
        default_accept=text("SAGEMAKER_DEFAULT_INVOCATIONS_ACCEPT"),
        max_payload_mb=6 if payload is None else payload,
        batch=switch("SAGEMAKER_BATCH"),
        selected_outputs=selected,
    )


def _script(is_only_model: bool, trusted: bool) -> ScriptOptions:
    """Read script mode's options. As in the toolkit, an only model gets a worker on each core."""
    submitted = text("SAGEMAKER_SUBMIT_DIRECTORY")
    workers = number(
        "SAGEMAKER_TS_MIN_WORKERS",
        "SAGEMAKER_MODEL_SERVER_WORKERS",
        "SAGEMAKER_NUM_MODEL_WORKERS",
        max_value=1024,
    )
    return ScriptOptions(
        program=text("SAGEMAKER_PROGRAM"),
        submitted=Submitted(submitted, root()) if submitted else None,
        framework=_choice(("MODELPORT_SAGEMAKER_FRAMEWORK",), FRAMEWORKS),
        hub_model=is_only_model and bool(text("HF_MODEL_ID")),
        task=text("HF_TASK"),
        trusted=trusted or text("HF_TRUST_REMOTE_CODE").lower() in ("1", "true", "yes", "on"),
        workers=workers or (0 if is_only_model else None),
        timeout=number(
            "SAGEMAKER_TS_RESPONSE_TIMEOUT",
            "SAGEMAKER_MODEL_SERVER_TIMEOUT_SECONDS",
            "SAGEMAKER_MODEL_SERVER_TIMEOUT",
        ),
        default_accept=text("SAGEMAKER_DEFAULT_INVOCATIONS_ACCEPT"),
        log_level=log_level(),
    )


def log_level() -> int:
    name = "SAGEMAKER_CONTAINER_LOG_LEVEL"
    return _LEVELS.get(text(name).upper()) or number(name) or _LEVELS["INFO"]


def text(name: str) -> str:
    """Read a variable, without the JSON quotes that the SDK puts on some values."""
    value = os.environ.get(name, "").strip()
    return value[1:-1] if re.fullmatch(r'"[^"]*"', value) else value


def switch(name: str) -> bool:
    return bool(units.boolean(_choice((name,), ("true", "false", "1", "0"))))


def number(*names: str, max_value: int = 10**9) -> int | None:
    """Read the first of these variables that is set, as a whole number."""
    for name in filter(text, names):
        if not re.fullmatch(r"[0-9]{1,10}", text(name)) or int(text(name)) > max_value:
            limit = f" up to {max_value}" if max_value < 10**9 else ""
            raise SetupError(f"{name} is `{clip(text(name))}`; expected a whole number{limit}")
        return int(text(name))
    return None


def _choice(names: tuple[str, ...], choices: tuple[str, ...]) -> str:
    for name in filter(text, names):
        if text(name).lower() not in choices:
            raise SetupError(f"{name} is `{clip(text(name))}`; expected one of {listing(choices)}")
        return text(name).lower()
    return ""
