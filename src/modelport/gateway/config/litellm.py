"""Read a LiteLLM config, with a `modelport` section of our own. See docs/gateway.md."""

import logging
import os
import re
from pathlib import Path
from typing import Annotated, Any, TypeVar
from urllib.parse import quote, urlsplit

import msgspec
from msgspec import Meta

from modelport.core.errors import SetupError, clip, listing
from modelport.formats import documents
from modelport.gateway.config import destinations
from modelport.gateway.config.routes_file import ENDPOINT
from modelport.gateway.settings import (
    Account,
    GatewayConfig,
    GatewayKey,
    OpenAIRoute,
    Route,
    SageMakerRoute,
)
from modelport.transport.auth import keys

log = logging.getLogger(__name__)

S = TypeVar("S", bound=msgspec.Struct)
_Name = Annotated[str, Meta(min_length=1, max_length=256)]
_Seconds = Annotated[float, Meta(gt=0, le=1e9)]
_Limit = Annotated[int, Meta(ge=1, le=10**12)]
_Fallbacks = list[dict[str, list[str]]]
_VARIABLE = "os.environ/"
_CREDENTIAL = "litellm_credential_name"
_VERSION = 1
_UNGUARDED = "is not supported; remove it to serve without that protection"
_PROTECTION = re.compile(r"(^|\.)(allowed_ips|modelport)(\.|\[|$)")
_MASTER_KEY = re.compile(r"master.?key$", re.IGNORECASE)
_AWS_ADDRESS = "AWS_ENDPOINT_URL_SAGEMAKER_RUNTIME", "AWS_ENDPOINT_URL"
# Those of `environment_variables` that decide a route's destination or credentials.
_EXPORTED = re.compile(r"(OPENAI|HOSTED_VLLM|AWS)_\w+|LITELLM_MASTER_KEY|USE_LITELLM_PROXY")


class _File(msgspec.Struct):
    model_list: list[Any] = []
    general_settings: Any = None
    router_settings: Any = None
    litellm_settings: Any = None
    credential_list: list[Any] = []
    environment_variables: dict[str, Any] = {}
    modelport: Any = None


class _Credential(msgspec.Struct):
    credential_name: str
    credential_values: dict[Any, Any]
    credential_info: Any = None


class _Entry(msgspec.Struct):
    model_name: _Name
    litellm_params: dict[Any, Any]


class _Params(msgspec.Struct, kw_only=True):
    model: str
    custom_llm_provider: str = ""
    weight: Annotated[float, Meta(ge=0, le=1e9)] = 1
    timeout: _Seconds | None = None


class _OpenAI(_Params, kw_only=True):
    api_base: str = ""
    api_key: str = ""
    extra_headers: dict[str, str] = {}


class _SageMaker(_Params, kw_only=True):
    aws_region_name: str = ""
    model_id: str = ""
    hf_model_name: str | None = None
    aws_access_key_id: str = ""
    aws_secret_access_key: str = ""
    aws_session_token: str = ""
    aws_profile_name: str = ""


class _General(msgspec.Struct):
    master_key: str | None = None


class _Library(msgspec.Struct):
    api_base: str = ""
    api_key: str = ""
    fallbacks: _Fallbacks = []
    default_fallbacks: list[str] = []
    request_timeout: _Seconds | None = None


class _Router(msgspec.Struct):
    default_litellm_params: dict[Any, Any] = {}
    fallbacks: _Fallbacks = []
    default_fallbacks: list[str] = []
    routing_strategy: str = "simple-shuffle"
    cooldown_time: Annotated[float, Meta(ge=0, le=1e9)] = GatewayConfig.cooldown
    timeout: _Seconds | None = None
    redis_url: str = ""
    redis_host: str = ""
    redis_port: Annotated[int, Meta(ge=1, le=65535)] = 6379
    redis_password: str = ""


class _ModelportSection(msgspec.Struct):
    version: int = _VERSION
    keys: list[Any] = []


class _Key(msgspec.Struct):
    name: _Name
    key: str
    models: list[str] | None = None
    requests_per_minute: _Limit | None = None
    tokens_per_minute: _Limit | None = None


def read(path: Path) -> GatewayConfig:
    """Read the config, and warn of what has no effect. Raises SetupError.

    As in LiteLLM, the config's `environment_variables` take effect in this process.
    """
    reader = _Reader(path)
    config = reader.config()
    if reader.unsupported:
        log.warning("%s: not supported, and passed over: %s", path, "; ".join(reader.unsupported))
    return config


def _with_includes(
    path: Path, replaced: list[tuple[str, Any]], within: tuple[Path, ...] = ()
) -> Any:
    """Load the YAML. An included file's lists are appended; its other sections replace ours.

    The settings that are lost that way are added to `replaced`, by their place.
    """
    document = documents.parse_yaml(documents.text_of(path), path)
    if not isinstance(document, dict):
        return document
    if path.resolve() in within:
        raise SetupError(f"{path} includes itself")
    for name in documents.convert(
        document.pop("include", None) or [], list[str], f"{path}: `include`"
    ):
        more = _with_includes(path.parent / name, replaced, (*within, path.resolve()))
        for key, value in documents.convert(more or {}, dict[str, Any], path.parent / name).items():
            joins = isinstance(value, list) and isinstance(document.get(key), list)
            for inner, old in _mapping(document.get(key)).items():
                if inner not in _mapping(value):
                    replaced.append((f"{key}.{inner}", old))
            document[key] = document[key] + value if joins else value
    return document


def _mapping(section: Any) -> dict[Any, Any]:
    return section if isinstance(section, dict) else {}


class _Reader:
    _file: _File
    _router: _Router
    _library: _Library

    def __init__(self, path: Path) -> None:
        self._path = path
        self._variables: dict[str, Any] = {}  # the config's own
        self.unsupported: list[str] = []
        self._ignored: list[tuple[str, Any]] = []  # each setting's place and value
        self._inherited: dict[str, str] = {}  # where a route's parameter is, if not in the route
        self._defaulted: tuple[str, str] | None = None  # a route with a default, and what it lacks

    def config(self) -> GatewayConfig:
        document = _with_includes(self._path, self._ignored)
        self._file = file = self._convert(document, _File, "")
        self._export(file.environment_variables)
        self._reject_protections(_mapping(document))
        self._router = router = self._convert(file.router_settings, _Router, "router_settings")
        self._library = library = self._convert(file.litellm_settings, _Library, "litellm_settings")
        if router.routing_strategy not in ("simple-shuffle", "least-busy"):
            self.unsupported.append(f"`routing_strategy: {clip(router.routing_strategy)}`")
        routes = [self._route(entry, f"model_list[{n}]") for n, entry in enumerate(file.model_list)]
        defaults = [{"*": section.default_fallbacks} for section in (library, router)]
        config = GatewayConfig(
            routes=[route for route in routes if route is not None],
            fallbacks={
                model.casefold(): [name.casefold() for name in names]
                for entry in (*defaults, *library.fallbacks, *router.fallbacks)
                for model, names in entry.items()
                if names
            },
            keys=self._keys(file),
            least_busy=router.routing_strategy == "least-busy",
            cooldown=router.cooldown_time,
            timeout=router.timeout or library.request_timeout or GatewayConfig.timeout,
            redis_url=router.redis_url or _redis_url(router),
        )
        self._ignore_unused(document)
        self._reject_misplaced(document, any(key.name == "master" for key in config.keys))
        return config

    def _ignore_unused(self, document: Any) -> None:
        """Mark as ignored the variables and credentials that nothing in the config names."""
        settings = [(k, str(v).strip()) for _, k, v in destinations.settings("", document, set())]
        texts = {value for _, value in settings}
        for name, value in self._file.environment_variables.items():
            if not (_VARIABLE + name in texts or destinations.VARIABLES.fullmatch(name)):
                self._ignored.append((f"environment_variables.{name}", value))
        named = {value for key, value in settings if key == _CREDENTIAL}
        named |= {self._environment.get(name.removeprefix(_VARIABLE), "") for name in named}
        for n, entry in enumerate(map(_mapping, self._file.credential_list)):
            if str(entry.get("credential_name")) not in named:
                place = f"credential_list[{n}].credential_values"
                self._ignored.append((place, entry.get("credential_values")))

    def _reject_misplaced(self, document: Any, has_master: bool) -> None:
        """Nothing that is ignored may send a prompt elsewhere, or leave the gateway open."""
        for section in [] if has_master else [("", document), *self._ignored]:
            for place, key, _ in destinations.settings(*section, set()):
                if _MASTER_KEY.search(key):
                    expected = "expected `general_settings.master_key`"
                    raise self._error(place, f"has no effect; {expected}")
        for section in self._ignored:
            for place, _, _ in destinations.settings(*section, set()):
                if _PROTECTION.search(place):
                    raise self._error(place, "has no effect there, and may limit who is served")
        why = self._defaulted and destinations.among_ignored(self._ignored, self._environment)
        if self._defaulted and why:
            raise self._no_default(*self._defaulted, why)

    @property
    def _environment(self) -> dict[str, str]:
        return {**os.environ, **self._variables}

    def _export(self, variables: dict[str, Any]) -> None:
        for name, value in variables.items():
            text = "" if value is None else str(value).strip()
            if _EXPORTED.fullmatch(name):
                if not (text := self._expand(text, f"environment_variables.{name}")).isprintable():
                    raise self._error(f"environment_variables.{name}", "has a control character")
                os.environ[name] = text
            elif text.startswith(_VARIABLE):
                self._variables[name] = os.environ.get(text.removeprefix(_VARIABLE), "")
            else:
                self._variables[name] = text

    def _reject_protections(self, document: dict[Any, Any]) -> None:
        """Reject guardrails and IP lists: ignoring one would let through what it stops."""
        guardrails = document.get("guardrails")
        for n, guardrail in enumerate(guardrails if isinstance(guardrails, list) else ()):
            if _mapping(_mapping(guardrail).get("litellm_params")).get("default_on"):
                raise self._error(f"guardrails[{n}]", _UNGUARDED)
        if _mapping(document.get("general_settings")).get("allowed_ips"):
            raise self._error("general_settings.allowed_ips", _UNGUARDED)

    def _keys(self, file: _File) -> list[GatewayKey]:
        master = self._convert(file.general_settings, _General, "general_settings").master_key
        if master is None:
            master = os.environ.get("LITELLM_MASTER_KEY") or None
        gateway_keys = []
        if master is not None:
            digest = keys.digest(master, f"{self._path}: `master_key`")
            gateway_keys.append(GatewayKey("master", digest))
        version = file.modelport.get("version") if isinstance(file.modelport, dict) else None
        if isinstance(version, int) and version > _VERSION:
            raise self._error("modelport.version", f"is {version}, which needs a later modelport")
        section = self._convert(file.modelport, _ModelportSection, "modelport", ours=True)
        for n, entry in enumerate(section.keys):
            where = f"modelport.keys[{n}]"
            key = self._convert(entry, _Key, where, True)
            models = None if key.models is None else frozenset(map(str.casefold, key.models))
            digest = keys.digest(key.key, f"{self._path}: `{where}.key`")
            limits = key.requests_per_minute or 0, key.tokens_per_minute or 0
            gateway_keys.append(GatewayKey(key.name, digest, models, *limits))
        return gateway_keys

    def _route(self, section: Any, where: str) -> Route | None:
        entry = self._convert(section, _Entry, where)
        where, params = f"{where}.litellm_params", entry.litellm_params
        beside = {k: v for k, v in section.items() if k not in _Entry.__struct_fields__}
        named = {key: params.get(key) for key in ("model", "custom_llm_provider")}
        first = self._convert(named, _Params, where)
        provider = first.custom_llm_provider or first.model.partition("/")[0]
        name = first.model.removeprefix(f"{provider}/")
        if "*" in entry.model_name + name:
            self.unsupported.append(f"the wildcard model `{entry.model_name}`")
        elif provider == "sagemaker_chat":
            params = self._complete(params, where)
            overridden = destinations.overridden(_AWS_ADDRESS, self._file.environment_variables)
            if why := destinations.unsupported_for_sagemaker(params) or overridden:
                raise self._error(where, f"cannot be served: {why}")
            aws = self._convert(params, _SageMaker, where)
            if not aws.aws_region_name:
                variables = "AWS_REGION_NAME", "AWS_REGION", "AWS_DEFAULT_REGION"
                self._check_default(beside | params, _SageMaker, variables, where)
            return self._sagemaker(entry.model_name, name, aws, where)
        elif provider in ("openai", "hosted_vllm"):
            params, prefix = self._complete(params, where), provider.upper()
            openai = self._convert(params, _OpenAI, where)
            if not openai.api_base:
                if provider != "openai":
                    self._ignored.append(("litellm_settings.api_base", self._library.api_base))
                bases = f"{prefix}_BASE_URL", f"{prefix}_API_BASE"
                self._check_default(beside | params, _OpenAI, bases, where)
            return self._openai(entry.model_name, name, openai, prefix, where)
        else:
            self.unsupported.append(
                f"`{clip(first.model)}` for model `{entry.model_name}` "
                "(expected openai/, hosted_vllm/ or sagemaker_chat/ in front)"
            )
        return None

    def _complete(self, params: dict[Any, Any], where: str) -> dict[Any, Any]:
        """A route's parameters, with those of its named credential and the router's defaults."""
        layers = [dict(self._router.default_litellm_params), dict(params)]
        names = [layer.pop(_CREDENTIAL) for layer in layers if _CREDENTIAL in layer]
        if names:
            layers.insert(1, dict(self._credential(names[-1], f"{where}.{_CREDENTIAL}")))
        places = "router_settings.default_litellm_params", "credential_list.credential_values"
        for place, layer in zip(places, layers[:-1], strict=False):
            self._inherited |= {f"{where}.{k}": f"{place}.{k}" for k in layer if k not in params}
        merged: dict[Any, Any] = {}
        for spelled, written in (pair for layer in layers for pair in layer.items()):
            key = "api_base" if spelled == "base_url" else spelled
            value = written
            if key in destinations.KEYS:
                value = self._expand(written, f"{where}.{spelled}")
                if value and merged.get(key) and value != merged[key]:
                    raise self._error(
                        where,
                        f"has two different values for `{key}`, from the route, its credential "
                        "or `default_litellm_params`; expected one",
                    )
            merged[key] = merged.get(key) if value in (None, "") else value
        if why := destinations.through_a_proxy(merged, _mapping(self._file.litellm_settings)):
            raise self._error(where, f"cannot be served: {why}")
        if merged.get("guardrails"):
            raise self._error(f"{where}.guardrails", _UNGUARDED)
        return merged

    def _credential(self, name: Any, where: str) -> dict[Any, Any]:
        name = self._expand(name, where)
        for n, entry in enumerate(self._file.credential_list):
            if _mapping(entry).get("credential_name") == name:
                return self._convert(entry, _Credential, f"credential_list[{n}]").credential_values
        raise self._error(where, f"is `{clip(name)}`, which is not in `credential_list`")

    def _check_default(
        self, params: dict[Any, Any], schema: type[_Params], variables: tuple[str, ...], where: str
    ) -> None:
        """A route takes a default destination only if nothing suggests that it has another."""
        key = "api_base" if schema is _OpenAI else "aws_region_name"
        self._defaulted = self._defaulted or (where, key)  # see `_reject_misplaced`
        why = destinations.overridden(variables, self._file.environment_variables)
        if key in params:
            why = f"its `{key}` is empty, or outside `litellm_params`"
        if not any(map(os.environ.get, variables)):
            why = why or destinations.in_dotenv(variables, self._path)
            if _mapping(self._file.general_settings).get("key_management_system"):
                why = why or f"`key_management_system` is not read, and may hold {variables[0]}"
        if why:
            raise self._no_default(where, key, why)

    def _no_default(self, where: str, key: str, why: str) -> SetupError:
        return self._error(where, f"would take the default destination, but {why}; set `{key}`")

    def _sagemaker(self, model: str, endpoint: str, params: _SageMaker, where: str) -> Route:
        for key, value in (("model", endpoint), ("model_id", params.model_id or "none")):
            if not ENDPOINT.fullmatch(value):
                raise self._error(f"{where}.{key}", f"has `{clip(value)}`, which is no valid name")
        if bool(params.aws_access_key_id) != bool(params.aws_secret_access_key):
            raise self._error(where, "needs both `aws_access_key_id` and `aws_secret_access_key`")
        secrets = params.aws_access_key_id, params.aws_secret_access_key, params.aws_session_token
        profile = params.aws_profile_name or os.environ.get("AWS_PROFILE_NAME", "")
        return SageMakerRoute(
            model=model,
            served_name=params.hf_model_name,
            weight=params.weight,
            timeout=params.timeout,
            endpoint=endpoint,
            component=params.model_id,
            region=params.aws_region_name or os.environ.get("AWS_REGION_NAME", ""),
            account=Account(*secrets, profile),
        )

    def _openai(self, model: str, name: str, params: _OpenAI, prefix: str, where: str) -> Route:
        """`prefix` begins the variables that stand in for a base and a key, as in LiteLLM."""
        inherited = [os.environ.get(f"{prefix}_{end}") for end in ("BASE_URL", "API_BASE")]
        library = self._library if prefix == "OPENAI" else _Library()
        public = "https://api.openai.com/v1" if prefix == "OPENAI" else ""
        base = params.api_base or library.api_base or next(filter(None, inherited), public)
        if not _is_url(base):
            expected = "is not valid; expected http[s]://HOST[:PORT]/PATH, with no password"
            raise self._error(f"{where}.api_base", expected)
        key = params.api_key or library.api_key or os.environ.get(f"{prefix}_API_KEY", "").strip()
        headers = {"authorization": f"Bearer {key}"} if key else {}
        headers |= {header.lower(): value for header, value in params.extra_headers.items()}
        return OpenAIRoute(
            model=model,
            served_name=name,
            weight=params.weight,
            timeout=params.timeout,
            base=base,
            headers=tuple(headers.items()),
        )

    def _convert(self, section: Any, schema: type[S], where: str, ours: bool = False) -> S:
        """Where the section is `ours`, a key that is unknown or empty is a mistake."""
        if not isinstance(section, dict | None):
            raise self._error(where, "is not a mapping; expected lines of `key: value`")
        values, fields = {}, schema.__struct_fields__
        for key, value in (section or {}).items():
            path = f"{where}.{key}".lstrip(".")
            if key in fields and value is not None:
                values[key] = value if schema in (_File, _Entry) else self._expand(value, path)
            elif ours and key in fields:
                raise self._error(path, "is empty; give it a value, or leave it out")
            elif ours:
                raise self._error(path, f"is not known; expected {listing(fields)}")
            elif key not in fields:
                self.unsupported.append(f"`{path}`")
                self._ignored.append((self._inherited.get(path, path), value))
        if schema is _Entry and "model_name" in values:
            values["model_name"] = self._expand(values["model_name"], f"{where}.model_name")
        return documents.convert(
            values, schema, f"{self._path}: `{where}`" if where else self._path
        )

    def _expand(self, value: Any, where: str) -> Any:
        if isinstance(value, dict):
            return {key: self._expand(inner, f"{where}.{key}") for key, inner in value.items()}
        if not isinstance(value, str):
            return value
        if not (value := value.strip()).startswith(_VARIABLE):
            return value
        name = value.removeprefix(_VARIABLE)
        if not (expanded := self._variables.get(name, os.environ.get(name, "")).strip()):
            raise self._error(where, f"names the variable `{clip(name)}`, which is not set")
        return expanded

    def _error(self, where: str, problem: str) -> SetupError:
        return SetupError(f"{self._path}: `{where}` {problem}")


def _redis_url(router: _Router) -> str:
    password = f":{quote(router.redis_password, safe='')}@" if router.redis_password else ""
    host = f"[{router.redis_host}]" if ":" in router.redis_host else router.redis_host
    return host and f"redis://{password}{host}:{router.redis_port}"


def _is_url(text: str) -> bool:
    try:
        url = urlsplit(text)
        plain = re.fullmatch(r"https?://[!-~]+", text) and "@" not in url.netloc
        return bool(plain and url.hostname and url.port != 0)
    except ValueError:
        return False
