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
from modelport.gateway.plan import Account, Key, OpenAIRoute, Plan, Route, SageMakerRoute
from modelport.gateway.routes_file import ENDPOINT
from modelport.transport import keys

log = logging.getLogger(__name__)

S = TypeVar("S", bound=msgspec.Struct)
_Name = Annotated[str, Meta(min_length=1, max_length=256)]
_Seconds = Annotated[float, Meta(gt=0, le=1e9)]
_Limit = Annotated[int, Meta(ge=1, le=10**12)]
_Fallbacks = list[dict[str, list[str]]]
_VARIABLE = "os.environ/"
_VERSION = 1


class _File(msgspec.Struct):
    model_list: list[Any] = []
    general_settings: Any = None
    router_settings: Any = None
    litellm_settings: Any = None
    modelport: Any = None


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
    fallbacks: _Fallbacks = []
    default_fallbacks: list[str] = []
    request_timeout: _Seconds | None = None


class _Router(msgspec.Struct):
    fallbacks: _Fallbacks = []
    default_fallbacks: list[str] = []
    routing_strategy: str = "simple-shuffle"
    cooldown_time: Annotated[float, Meta(ge=0, le=1e9)] = Plan.cooldown
    timeout: _Seconds | None = None
    redis_url: str = ""
    redis_host: str = ""
    redis_port: Annotated[int, Meta(ge=1, le=65535)] = 6379
    redis_password: str = ""


class _Own(msgspec.Struct):
    version: int = _VERSION
    keys: list[Any] = []


class _Key(msgspec.Struct):
    name: _Name
    key: str
    models: list[str] | None = None
    requests_per_minute: _Limit | None = None
    tokens_per_minute: _Limit | None = None


def read(path: Path) -> Plan:
    """Raises SetupError. What has no effect is named in a warning."""
    reader = _Reader(path)
    plan = reader.plan()
    if reader.unsupported:
        log.warning("%s: not supported, and passed over: %s", path, "; ".join(reader.unsupported))
    return plan


class _Reader:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.unsupported: list[str] = []

    def plan(self) -> Plan:
        given = documents.parse_yaml(documents.text_of(self._path), self._path)
        file = self._shape(given, _File, "")
        router = self._shape(file.router_settings, _Router, "router_settings")
        library = self._shape(file.litellm_settings, _Library, "litellm_settings")
        if router.routing_strategy not in ("simple-shuffle", "least-busy"):
            self.unsupported.append(f"`routing_strategy: {clip(router.routing_strategy)}`")
        found = [self._route(entry, f"model_list[{n}]") for n, entry in enumerate(file.model_list)]
        defaults = [{"*": section.default_fallbacks} for section in (library, router)]
        return Plan(
            routes=[route for route in found if route is not None],
            fallbacks={
                model.casefold(): [name.casefold() for name in names]
                for entry in (*defaults, *library.fallbacks, *router.fallbacks)
                for model, names in entry.items()
                if names
            },
            keys=self._keys(file),
            least_busy=router.routing_strategy == "least-busy",
            cooldown=router.cooldown_time,
            timeout=router.timeout or library.request_timeout or Plan.timeout,
            redis_url=router.redis_url or _redis_url(router),
        )

    def _keys(self, file: _File) -> list[Key]:
        master = self._shape(file.general_settings, _General, "general_settings").master_key
        if master is None:
            master = os.environ.get("LITELLM_MASTER_KEY") or None
        found = []
        if master is not None:
            found.append(Key("master", keys.digest(master, f"{self._path}: `master_key`")))
        version = file.modelport.get("version") if isinstance(file.modelport, dict) else None
        if isinstance(version, int) and version > _VERSION:
            raise self._error("modelport.version", f"is {version}, which needs a later modelport")
        for n, entry in enumerate(self._shape(file.modelport, _Own, "modelport", True).keys):
            where = f"modelport.keys[{n}]"
            own = self._shape(entry, _Key, where, True)
            models = None if own.models is None else frozenset(map(str.casefold, own.models))
            digest = keys.digest(own.key, f"{self._path}: `{where}.key`")
            limits = own.requests_per_minute or 0, own.tokens_per_minute or 0
            found.append(Key(own.name, digest, models, *limits))
        return found

    def _route(self, given: Any, where: str) -> Route | None:
        entry = self._shape(given, _Entry, where)
        where, params = f"{where}.litellm_params", entry.litellm_params
        named = {key: params.get(key) for key in ("model", "custom_llm_provider")}
        first = self._shape(named, _Params, where)
        provider = first.custom_llm_provider or first.model.partition("/")[0]
        name = first.model.removeprefix(f"{provider}/")
        if "*" in entry.model_name + name:
            self.unsupported.append(f"the wildcard model `{entry.model_name}`")
        elif provider == "sagemaker_chat":
            own = self._shape(params, _SageMaker, where)
            return self._sagemaker(entry.model_name, name, own, where)
        elif provider in ("openai", "hosted_vllm"):
            other = self._shape(params, _OpenAI, where)
            return self._openai(entry.model_name, name, other, provider.upper(), where)
        else:
            self.unsupported.append(
                f"`{clip(first.model)}` for model `{entry.model_name}` "
                "(expected openai/, hosted_vllm/ or sagemaker_chat/ in front)"
            )
        return None

    def _sagemaker(self, model: str, endpoint: str, own: _SageMaker, where: str) -> Route:
        for key, value in (("model", endpoint), ("model_id", own.model_id or "none")):
            if not ENDPOINT.fullmatch(value):
                raise self._error(f"{where}.{key}", f"has `{clip(value)}`, which is no valid name")
        if bool(own.aws_access_key_id) != bool(own.aws_secret_access_key):
            raise self._error(where, "needs both `aws_access_key_id` and `aws_secret_access_key`")
        secrets = own.aws_access_key_id, own.aws_secret_access_key, own.aws_session_token
        return SageMakerRoute(
            model=model,
            served_name=own.hf_model_name,
            weight=own.weight,
            timeout=own.timeout,
            endpoint=endpoint,
            component=own.model_id,
            region=own.aws_region_name or os.environ.get("AWS_REGION_NAME", ""),
            account=Account(*secrets, own.aws_profile_name),
        )

    def _openai(self, model: str, name: str, own: _OpenAI, prefix: str, where: str) -> Route:
        """`prefix` begins the variables that stand in for a base and a key, as in LiteLLM."""
        usual = [os.environ.get(f"{prefix}_{end}") for end in ("BASE_URL", "API_BASE")]
        public = "https://api.openai.com/v1" if prefix == "OPENAI" else ""
        base = own.api_base or next(filter(None, usual), public)
        if not _is_url(base):
            expected = "is not valid; expected http[s]://HOST[:PORT]/PATH, with no password"
            raise self._error(f"{where}.api_base", expected)
        key = own.api_key or os.environ.get(f"{prefix}_API_KEY", "").strip()
        headers = {"authorization": f"Bearer {key}"} if key else {}
        headers |= {header.lower(): value for header, value in own.extra_headers.items()}
        return OpenAIRoute(
            model=model,
            served_name=name,
            weight=own.weight,
            timeout=own.timeout,
            base=base,
            headers=tuple(headers.items()),
        )

    def _shape(self, given: Any, kind: type[S], where: str, ours: bool = False) -> S:
        """Where the section is `ours`, a key that is unknown or empty is a mistake."""
        if not isinstance(given, dict | None):
            raise self._error(where, "is not a mapping; expected lines of `key: value`")
        values = {}
        for key, value in (given or {}).items():
            path = f"{where}.{key}".lstrip(".")
            if key in kind.__struct_fields__ and value is not None:
                values[key] = value if kind in (_File, _Entry) else self._expand(value, path)
            elif ours and key in kind.__struct_fields__:
                raise self._error(path, "is empty; give it a value, or leave it out")
            elif ours:
                raise self._error(path, f"is not known; expected {listing(kind.__struct_fields__)}")
            elif key not in kind.__struct_fields__:
                self.unsupported.append(f"`{path}`")
        if kind is _Entry and "model_name" in values:
            values["model_name"] = self._expand(values["model_name"], f"{where}.model_name")
        return documents.shaped(values, kind, f"{self._path}: `{where}`" if where else self._path)

    def _expand(self, value: Any, where: str) -> Any:
        if isinstance(value, dict):
            return {key: self._expand(inner, f"{where}.{key}") for key, inner in value.items()}
        if not isinstance(value, str):
            return value
        if not (value := value.strip()).startswith(_VARIABLE):
            return value
        name = value.removeprefix(_VARIABLE)
        if not (found := os.environ.get(name, "").strip()):
            raise self._error(where, f"names the variable `{clip(name)}`, which is not set")
        return found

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
