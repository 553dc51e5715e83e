"""A model's settings, as model-config.yaml, config.properties and a register call give them."""

import logging
from pathlib import Path
from typing import Annotated, Any, Self

import msgspec
from msgspec import Meta, structs

from modelport.core.errors import SetupError, clip

log = logging.getLogger(__name__)

MOST_WORKERS = 1024
_Number = Annotated[int, Meta(ge=0, lt=2**31)]
_Workers = Annotated[int, Meta(ge=0, le=MOST_WORKERS)]


class ModelSettings(msgspec.Struct, frozen=True, kw_only=True, rename="camel"):
    """Each default stands for unset."""

    min_workers: _Workers = 0
    max_workers: _Workers = 0
    batch_size: _Number = 0
    max_batch_delay: _Number = -1  # in milliseconds
    response_timeout: _Number = 0  # in seconds
    startup_timeout: _Number = 0

    def over(self, *others: "ModelSettings") -> "ModelSettings":
        """Each setting from the first that has it."""
        unset, chosen = ModelSettings(), {}
        for name in ModelSettings.__struct_fields__:
            values = (getattr(settings, name) for settings in (self, *others))
            chosen[name] = next(
                (v for v in values if v != getattr(unset, name)), getattr(unset, name)
            )
        return ModelSettings(**chosen)

    def with_workers(self, least: int, most: int) -> Self:
        return structs.replace(self, min_workers=least, max_workers=most)


DEFAULTS = ModelSettings(batch_size=1, max_batch_delay=100)


class ModelYaml(ModelSettings, frozen=True, kw_only=True):
    """What the server reads of model-config.yaml. The handler gets all of it."""

    device_type: str = ""
    device_ids: tuple[_Number, ...] = ()
    job_queue_size: _Number = 0
    client_timeout_in_mills: _Number = 0
    max_retry_timeout_in_sec: _Number = 300
    continuous_batching: bool = False
    sequence_batching: bool = False
    sequence_max_idle_m_sec: _Number = 0
    max_num_sequence: _Number = 0
    parallel_type: str = ""
    parallel_level: _Number = 0
    use_venv: bool = False
    # These have no effect.
    use_job_ticket: bool = False
    async_communication: bool = False
    sequence_timeout_m_sec: _Number = 0
    max_sequence_job_queue_size: _Number = 0


def read_model_yaml(given: dict[Any, Any], path: Path, model: str) -> ModelYaml:
    """As in TorchServe, a value of the wrong kind is passed over with a warning."""

    def warn(text: str) -> None:
        log.warning("Model `%s`: in %s, %s", model, path.name, text)

    values = {}
    for field in structs.fields(ModelYaml):
        if (value := given.get(field.encode_name)) is not None:
            try:
                values[field.name] = msgspec.convert(value, field.type, strict=False)
            except msgspec.ValidationError as error:
                warn(f"`{field.encode_name}: {clip(value)}` is passed over: {error}")
    found = ModelYaml(**values)
    if found.parallel_type.lower() in ("tp", "pp", "pptp"):
        raise SetupError(
            f"{path}: `parallelType: {found.parallel_type}` needs torchrun, which is not supported"
        )
    for name in ("useJobTicket", "asyncCommunication", "sequenceTimeoutMSec"):
        if given.get(name):
            warn(f"`{name}` has no effect")
    if not 0 < found.min_workers <= found.max_workers:
        if found.min_workers:
            warn("`minWorkers` has no effect without a `maxWorkers` that is as large")
        return found.with_workers(0, 0)
    return found
