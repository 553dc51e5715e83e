"""Read SageMaker's environment variables. An empty one is unset. Each raises SetupError."""

import os
import re

from modelport.codecs.xgboost_responses import SELECTABLE
from modelport.core.errors import SetupError, clip, listing
from modelport.formats.ml_root import root
from modelport.formats.script_options import FRAMEWORKS, ScriptOptions, Submitted
from modelport.protocols.sagemaker.endpoint import Endpoint

_LEVELS = {"DEBUG": 10, "INFO": 20, "WARN": 30, "WARNING": 30, "ERROR": 40, "CRITICAL": 50}


def endpoint() -> Endpoint:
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
        inference_type=_choice(
            ("SAGEMAKER_TRITON_INFERENCE_TYPE",), ("infer", "generate", "generate_stream")
        )
        or "infer",
        default_accept=text("SAGEMAKER_DEFAULT_INVOCATIONS_ACCEPT"),
        max_payload_mb=6 if payload is None else payload,
        batch=switch("SAGEMAKER_BATCH"),
        selected_outputs=selected,
    )


def script(alone: bool, trusted: bool) -> ScriptOptions:
    """A model that has the machine `alone` gets a worker on each core, as in the toolkit."""
    submitted = text("SAGEMAKER_SUBMIT_DIRECTORY")
    workers = number(
        "SAGEMAKER_TS_MIN_WORKERS",
        "SAGEMAKER_MODEL_SERVER_WORKERS",
        "SAGEMAKER_NUM_MODEL_WORKERS",
        most=1024,
    )
    return ScriptOptions(
        program=text("SAGEMAKER_PROGRAM"),
        submitted=Submitted(submitted, root()) if submitted else None,
        framework=_choice(("MODELPORT_SAGEMAKER_FRAMEWORK",), FRAMEWORKS),
        hub_model=alone and bool(text("HF_MODEL_ID")),
        task=text("HF_TASK"),
        trusted=trusted or text("HF_TRUST_REMOTE_CODE").lower() in ("1", "true", "yes", "on"),
        workers=workers or (0 if alone else None),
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
    """The SDK passes some values on in JSON's quotes."""
    value = os.environ.get(name, "").strip()
    return value[1:-1] if re.fullmatch(r'"[^"]*"', value) else value


def switch(name: str) -> bool:
    return _choice((name,), ("true", "false", "1", "0")) in ("true", "1")


def number(*names: str, most: int = 10**9) -> int | None:
    """The first of these that is set."""
    for name in filter(text, names):
        if not re.fullmatch(r"[0-9]{1,10}", text(name)) or int(text(name)) > most:
            limit = f" up to {most}" if most < 10**9 else ""
            raise SetupError(f"{name} is `{clip(text(name))}`; expected a whole number{limit}")
        return int(text(name))
    return None


def _choice(names: tuple[str, ...], choices: tuple[str, ...]) -> str:
    for name in filter(text, names):
        if text(name).lower() not in choices:
            raise SetupError(f"{name} is `{clip(text(name))}`; expected one of {listing(choices)}")
        return text(name).lower()
    return ""
