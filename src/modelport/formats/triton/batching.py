"""A config's `dynamic_batching`, and the tensors that describe a ragged batch."""

from modelport.core.errors import listing
from modelport.core.spec import Batching, QueuePolicy, TensorSpec
from modelport.formats.config.config_file import ConfigFile
from modelport.formats.config.schema import Message, datatype_name

_DELAY = 1  # ModelQueuePolicy.TimeoutAction
RAGGED_BACKENDS = ("onnxruntime", "pytorch")  # those that are given a ragged batch as flat arrays


def read(config: Message, origin: ConfigFile) -> Batching:
    if not config.HasField("dynamic_batching"):
        return Batching()
    given = config.dynamic_batching
    levels = given.priority_levels
    for level in [given.default_priority_level, *given.priority_queue_policy] if levels else []:
        if not 1 <= level <= levels:
            field = "default_priority_level"
            field = field if level == given.default_priority_level else "priority_queue_policy"
            raise origin.error(
                f"`{field}` has level {level}; expected 1 to `priority_levels`, which is {levels}",
                field,
            )
    if given.priority_queue_policy and not levels:
        raise origin.error(
            "`priority_queue_policy` needs `priority_levels`", "priority_queue_policy"
        )
    return Batching(
        config.max_batch_size,
        preferred_sizes(given, config.max_batch_size),
        given.max_queue_delay_microseconds * 1000,
        ordered=given.preserve_ordering,
        levels=levels,
        default_level=given.default_priority_level if levels else 0,
        policy=_policy(given.default_queue_policy),
        policies={level: _policy(own) for level, own in given.priority_queue_policy.items()},
    )


def preferred_sizes(given: Message, most: int) -> tuple[int, ...]:
    """Also fills in the default, as Triton shows it."""
    if most and not given.preferred_batch_size:
        given.preferred_batch_size.append(most)
    return tuple(sorted(size for size in given.preferred_batch_size if size <= most))


def size_inputs(config: Message, origin: ConfigFile) -> dict[str, TensorSpec]:
    """The targets of `batch_input`. Checks `batch_output` too."""
    inputs, outputs = [t.name for t in config.input], [t.name for t in config.output]
    for field in ("batch_input", "batch_output"):
        for given in getattr(config, field):
            if len(given.source_input) != 1 or given.source_input[0] not in inputs:
                raise origin.error(
                    f"`{field}` has `source_input` {listing(given.source_input)}; "
                    f"expected one of {listing(inputs)}",
                    field,
                )
    for given in config.batch_output:
        if unknown := [name for name in given.target_name if name not in outputs]:
            raise origin.error(f"there is no output {listing(unknown)}", "batch_output")
    made: dict[str, TensorSpec] = {}
    for given in config.batch_input:
        datatype = datatype_name(given.data_type)
        if datatype not in ("INT32", "INT64", "FP32"):
            raise origin.error(
                "a `batch_input` needs a `data_type` of TYPE_INT32, TYPE_INT64 or TYPE_FP32",
                "batch_input",
            )
        made |= {name: TensorSpec(name, datatype) for name in given.target_name}
    return made if config.backend in RAGGED_BACKENDS else {}


def _policy(given: Message) -> QueuePolicy:
    return QueuePolicy(
        given.max_queue_size,
        given.default_timeout_microseconds * 1000,
        given.allow_timeout_override,
        given.timeout_action == _DELAY,
    )
