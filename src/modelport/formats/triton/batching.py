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
    queue = config.dynamic_batching
    levels = queue.priority_levels
    for level in [queue.default_priority_level, *queue.priority_queue_policy] if levels else []:
        if not 1 <= level <= levels:
            field = "default_priority_level"
            field = field if level == queue.default_priority_level else "priority_queue_policy"
            raise origin.error(
                f"`{field}` has level {level}; expected 1 to `priority_levels`, which is {levels}",
                field,
            )
    if queue.priority_queue_policy and not levels:
        raise origin.error(
            "`priority_queue_policy` needs `priority_levels`", "priority_queue_policy"
        )
    return Batching(
        config.max_batch_size,
        preferred_sizes(queue, config.max_batch_size),
        queue.max_queue_delay_microseconds * 1000,
        ordered=queue.preserve_ordering,
        levels=levels,
        default_level=queue.default_priority_level if levels else 0,
        policy=_policy(queue.default_queue_policy),
        policies={level: _policy(policy) for level, policy in queue.priority_queue_policy.items()},
    )


def preferred_sizes(queue: Message, max_batch_size: int) -> tuple[int, ...]:
    """Return the preferred batch sizes, and fill in their default as Triton shows it."""
    if max_batch_size and not queue.preferred_batch_size:
        queue.preferred_batch_size.append(max_batch_size)
    return tuple(sorted(size for size in queue.preferred_batch_size if size <= max_batch_size))


def size_inputs(config: Message, origin: ConfigFile) -> dict[str, TensorSpec]:
    """The targets of `batch_input`. Checks `batch_output` too."""
    inputs, outputs = [t.name for t in config.input], [t.name for t in config.output]
    for field in ("batch_input", "batch_output"):
        for entry in getattr(config, field):
            if len(entry.source_input) != 1 or entry.source_input[0] not in inputs:
                raise origin.error(
                    f"`{field}` has `source_input` {listing(entry.source_input)}; "
                    f"expected one of {listing(inputs)}",
                    field,
                )
    for entry in config.batch_output:
        if unknown := [name for name in entry.target_name if name not in outputs]:
            raise origin.error(f"there is no output {listing(unknown)}", "batch_output")
    made: dict[str, TensorSpec] = {}
    for entry in config.batch_input:
        datatype = datatype_name(entry.data_type)
        if datatype not in ("INT32", "INT64", "FP32"):
            raise origin.error(
                "a `batch_input` needs a `data_type` of TYPE_INT32, TYPE_INT64 or TYPE_FP32",
                "batch_input",
            )
        made |= {name: TensorSpec(name, datatype) for name in entry.target_name}
    return made if config.backend in RAGGED_BACKENDS else {}


def _policy(policy: Message) -> QueuePolicy:
    return QueuePolicy(
        policy.max_queue_size,
        policy.default_timeout_microseconds * 1000,
        policy.allow_timeout_override,
        policy.timeout_action == _DELAY,
    )
