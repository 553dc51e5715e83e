"""How each of PyTorch's operators treats the rows. One that is not in `RULES` proves nothing."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Callable

from modelport.runtimes.independence import sizes, tracking
from modelport.runtimes.independence.sizes import Size, Symbolic
from modelport.runtimes.independence.tracking import Value
from modelport.runtimes.independence.verdict import DependentError, UnprovenError

# By the names in the operator's schema. A tensor is a Value, and an integer is a Size.
Arguments = Mapping[str, Any]
Rule = Callable[[Any, Arguments], Any]  # it is given the first argument, and then all of them
RULES: dict[str, Rule] = {}
_END = 2**63 - 1


def _rule(names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, (list, tuple, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(item)
    else:
        yield value


def _tensors(arguments: Any) -> list[Value]:
    """The tensors among an operator's arguments. Its numbers must not depend on the batch."""
    return [
        tracking.data(_as_tensor(leaf))
        for leaf in leaves(arguments)
        if isinstance(leaf, (Value, Symbolic))
    ]


def _weights(arguments: Arguments) -> list[Value]:
    return _tensors(list(arguments.values())[1:])


def _as_tensor(value: Any) -> Value:
    if isinstance(value, Value):
        return value
    return Value((), (value,) if isinstance(value, (int, Symbolic)) else None)


def _axes(dim: Any) -> list[int]:
    return [tracking.constant(axis) for axis in leaves([] if dim is None else dim)]


@_rule("""
    abs acos asin atan atan2 bitwise_and bitwise_not bitwise_or bitwise_xor ceil celu clamp
    clamp_max clamp_min clip cos cosh div elu erf erfc exp exp2 expm1 floor fmod ge gelu gt
    hardshrink hardsigmoid hardswish hardtanh isfinite isinf isnan le leaky_relu lerp log log10
    log1p log2 log_sigmoid logical_and logical_not logical_or logical_xor logit lt masked_fill
    maximum minimum mish nan_to_num ne eq neg pow reciprocal relu relu6 remainder round rsqrt rsub
    selu sigmoid sign silu sin sinh softplus softshrink sqrt square tan tanh threshold true_divide
    trunc addcmul addcdiv copy fill zero __and__ __or__ __xor__ __invert__
""")
def _elementwise(x: Any, arguments: Arguments) -> Value:
    if not any(isinstance(value, Value) for value in arguments.values()):
        raise ValueError
    return tracking.broadcast(*_tensors(dict(arguments)))


def _arithmetic(operation: str) -> Rule:
    def rule(x: Any, arguments: Arguments) -> Any:
        other = list(arguments.values())[1]
        if isinstance(x, (int, Symbolic)) and isinstance(other, (int, Symbolic)):
            return sizes.compute(operation, x, other)
        if arguments.get("alpha", 1) != 1 or not isinstance(x, Value):
            return _elementwise(x, arguments)
        return tracking.arithmetic(operation, x, _as_tensor(other))

    return rule


RULES.update({name: _arithmetic(name) for name in ("add", "sub", "mul")})
RULES.update(dict.fromkeys(("floor_divide", "floordiv"), _arithmetic("div")))


@_rule("div")
def _divide(x: Any, arguments: Arguments) -> Any:
    rule = RULES["floor_divide"] if arguments.get("rounding_mode") else _elementwise
    return rule(x, arguments)


@_rule("where")
def _where(x: Value, arguments: Arguments) -> Value:
    if len(arguments) != 3:  # with only a condition, it lists indices
        raise ValueError
    return tracking.broadcast(*_tensors(dict(arguments)))


@_rule("alias clone contiguous detach lift_fresh lift_fresh_copy")
def _identity(x: Value, arguments: Arguments) -> Value:
    return x


@_rule("to _to_copy type_as")
def _convert(x: Value, arguments: Arguments) -> Value:
    return x if str(arguments.get("dtype")) in ("4", "torch.int64") else tracking.data(x)


@_rule("dropout feature_dropout alpha_dropout")
def _dropout(x: Value, arguments: Arguments) -> Value:
    if arguments["train"] and arguments["p"]:
        raise UnprovenError("draws random numbers")
    return x


@_rule("size sym_size")
def _size(x: Value, arguments: Arguments) -> Any:
    dims = list(map(sizes.as_number, x.dims))
    return dims[arguments["dim"]] if "dim" in arguments else dims


@_rule("NumToTensor")
def _number_to_tensor(x: Any, arguments: Arguments) -> Value:
    return _as_tensor(x)


@_rule("Int ScalarImplicit IntImplicit")
def _tensor_to_number(x: Any, arguments: Arguments) -> Size:
    (number,) = tracking.integers(_as_tensor(x))
    return number


@_rule("zeros ones full new_zeros new_ones new_full scalar_tensor")
def _filled(x: Any, arguments: Arguments) -> Value:
    tracking.shared(*_tensors([arguments.get("fill_value"), arguments.get("s")]))
    return Value(tuple(arguments.get("size", ())))


@_rule("zeros_like ones_like full_like")
def _filled_like(x: Value, arguments: Arguments) -> Value:
    tracking.shared(*_weights(arguments))
    return Value(x.dims)


@_rule("arange")
def _arange(x: Any, arguments: Arguments) -> Value:
    start, end, step = arguments.get("start", 0), arguments["end"], arguments.get("step", 1)
    if (start, step) == (0, 1) and not isinstance(end, float):
        return tracking.arange(end)
    tracking.shared(*_tensors([start, end, step]))
    return Value((sizes.derived_length("range", start, end, step),))


@_rule("view reshape _unsafe_view view_as reshape_as")
def _reshape(x: Value, arguments: Arguments) -> Value:
    target = list(arguments.values())[1]
    return tracking.reshape(x, target.dims if isinstance(target, Value) else target)


@_rule("flatten")
def _flatten(x: Value, arguments: Arguments) -> Value:
    start, end = x.index(arguments["start_dim"]), x.index(arguments["end_dim"])
    return tracking.flatten(x, *range(start + 1), *range(end + 1, len(x.dims) + 1))


@_rule("unflatten")
def _unflatten(x: Value, arguments: Arguments) -> Value:
    at = x.index(arguments["dim"])
    return tracking.reshape(x, [*x.dims[:at], *arguments["sizes"], *x.dims[at + 1 :]])


@_rule("permute")
def _permute(x: Value, arguments: Arguments) -> Value:
    return tracking.permute(x, arguments["dims"])


@_rule("transpose t")
def _transpose(x: Value, arguments: Arguments) -> Value:
    order, a, b = list(range(len(x.dims))), arguments.get("dim0", 0), arguments.get("dim1", -1)
    order[a], order[b] = order[b], order[a]
    return tracking.permute(x, order)


@_rule("unsqueeze")
def _unsqueeze(x: Value, arguments: Arguments) -> Value:
    return tracking.unsqueeze(x, [arguments["dim"]])


@_rule("squeeze")
def _squeeze(x: Value, arguments: Arguments) -> Value:
    axes = _axes(arguments["dim"]) if "dim" in arguments else None
    return tracking.squeeze(x, tracking.unit_axes(x, axes))


@_rule("expand expand_as broadcast_to")
def _expand(x: Value, arguments: Arguments) -> Value:
    target = arguments["other"].dims if "other" in arguments else arguments["size"]
    return tracking.broadcast(x, Value(tuple(1 if size == -1 else size for size in target)))


@_rule("repeat tile")
def _repeat(x: Value, arguments: Arguments) -> Value:
    return tracking.tile(x, list(arguments.values())[1])


@_rule("cat concat")
def _concat(x: Sequence[Value], arguments: Arguments) -> Value:
    return tracking.concat(x, arguments["dim"])


@_rule("stack")
def _stack(x: Sequence[Value], arguments: Arguments) -> Value:
    return tracking.concat([tracking.unsqueeze(v, [arguments["dim"]]) for v in x], arguments["dim"])


@_rule("slice")
def _slice(x: Value, arguments: Arguments) -> Value:
    start, end = arguments["start"] or 0, _END if arguments["end"] is None else arguments["end"]
    return tracking.cut(x, arguments["dim"], start, end, arguments["step"])


@_rule("select")
def _select(x: Value, arguments: Arguments) -> Value:
    return tracking.take(x, arguments["dim"], _as_tensor(arguments["index"]))


@_rule("unbind")
def _unbind(x: Value, arguments: Arguments) -> list[Value]:
    axis = arguments["dim"]
    return [tracking.reduce(x, [axis], False)] * tracking.constant(x.dims[axis])


@_rule("chunk split split_with_sizes")
def _split(x: Value, arguments: Arguments) -> list[Value]:
    axis, parts = arguments["dim"], list(arguments.values())[1]
    if not isinstance(parts, (list, tuple)):
        size = tracking.constant(tracking.along(x, [axis]).dims[axis])
        step = -(-size // parts) if "chunks" in arguments else parts
        parts = [min(step, size - at) for at in range(0, size, step)]
    return [tracking.resize(x, {axis: part}) for part in parts]


@_rule("pad constant_pad_nd")
def _pad(x: Value, arguments: Arguments) -> Value:
    tracking.shared(*_weights(arguments))
    pairs = zip(arguments["pad"][::2], arguments["pad"][1::2])
    return tracking.pad(x, {-at: pair for at, pair in enumerate(pairs, 1)})


@_rule("embedding")
def _embedding(x: Value, arguments: Arguments) -> Value:
    return tracking.take(x, 0, arguments["indices"])


@_rule("index_select")
def _index_select(x: Value, arguments: Arguments) -> Value:
    return tracking.take(x, arguments["dim"], tracking.reshape(arguments["index"], [-1]))


@_rule("gather")
def _gather(x: Value, arguments: Arguments) -> Value:
    return tracking.take_along(x, arguments["dim"], arguments["index"])


@_rule("index")
def _index(x: Value, arguments: Arguments) -> Value:
    """Only `x[:, vector]` and `x[arange(rows), ...]`, since an index may also be a mask."""
    first, *others = indices = arguments["indices"]
    if not any(indices[:-1]) and len(indices[-1].dims) == 1 and indices[-1].axis is None:
        tracking.shared(indices[-1])
        return tracking.resize(x, {len(others): sizes.length()})
    if first.offsets != tracking.POSITIONS or not first.dims[0] == x.dims[0] == sizes.ROWS:
        raise ValueError
    picked = tracking.broadcast(Value(first.dims), *others)
    return Value((*picked.dims, *tracking.data(x).dims[1 + len(others) :]))


@_rule("""
    all amax amin any argmax argmin linalg_vector_norm logsumexp mean norm prod std sum var
    frobenius_norm linalg_norm
""")
def _reduce(x: Value, arguments: Arguments) -> Value:
    tracking.shared(*_weights(arguments))
    return tracking.reduce(x, _axes(arguments.get("dim")), arguments.get("keepdim", False))


@_rule("max min")
def _extreme(x: Value, arguments: Arguments) -> Any:
    if "other" in arguments:
        return _elementwise(x, arguments)
    return [_reduce(x, arguments)] * 2 if "dim" in arguments else _reduce(x, arguments)


@_rule("softmax _softmax _safe_softmax log_softmax _log_softmax cumsum cumprod argsort")
def _along(x: Value, arguments: Arguments) -> Value:
    return tracking.along(x, [arguments["dim"]])


@_rule("topk sort")
def _sort(x: Value, arguments: Arguments) -> list[Value]:
    axis = arguments["dim"]
    return [tracking.resize(x, {axis: arguments.get("k", x.dims[axis])})] * 2


@_rule("flip roll")
def _reorder(x: Value, arguments: Arguments) -> Value:
    tracking.shared(*_weights(arguments))
    return tracking.along(x, arguments["dims"] or range(len(x.dims)))


@_rule("tril triu")
def _triangle(x: Value, arguments: Arguments) -> Value:
    tracking.shared(*_weights(arguments))
    return tracking.along(x, [-2, -1])


@_rule("layer_norm rms_norm")
def _layer_norm(x: Value, arguments: Arguments) -> Value:
    tracking.shared(*_weights(arguments))
    return tracking.along(x, range(-len(arguments["normalized_shape"]), 0))


@_rule("batch_norm group_norm instance_norm prelu")
def _per_channel(x: Value, arguments: Arguments) -> Value:
    updates = arguments.get("use_input_stats") and arguments["running_mean"] is not None
    if arguments.get("training") or updates:
        raise DependentError("takes statistics across rows, as in training")
    return tracking.per_row(x, x.dims[1:], *_weights(arguments))


@_rule("native_layer_norm")
def _native_layer_norm(x: Value, arguments: Arguments) -> list[Value]:
    return [_layer_norm(x, arguments)]


@_rule("_native_batch_norm_legit_no_training")
def _native_batch_norm(x: Value, arguments: Arguments) -> list[Value]:
    return [_per_channel(x, arguments)]


@_rule("linear")
def _linear(x: Value, arguments: Arguments) -> Value:
    weight = arguments["weight"]
    product = tracking.matmul(x, tracking.permute(weight, range(len(weight.dims))[::-1]))
    return tracking.broadcast(product, *_tensors(arguments["bias"]))


@_rule("matmul mm bmm mv")
def _matmul(x: Value, arguments: Arguments) -> Value:
    return tracking.matmul(*arguments.values())


@_rule("addmm baddbmm")
def _add_matmul(x: Value, arguments: Arguments) -> Value:
    _, a, b, *factors = arguments.values()
    return tracking.broadcast(x, tracking.matmul(a, b), *_tensors(factors))


@_rule("einsum")
def _einsum(x: str, arguments: Arguments) -> Value:
    return tracking.einsum(x, arguments["tensors"])


@_rule("scaled_dot_product_attention")
def _attention(x: Value, arguments: Arguments) -> Value:
    if arguments["dropout_p"] or arguments.get("enable_gqa"):
        raise ValueError
    keys = _transpose(arguments["key"], {"dim0": -2, "dim1": -1})
    scores = tracking.broadcast(tracking.matmul(x, keys), *_tensors(arguments["attn_mask"]))
    return tracking.matmul(tracking.along(scores, [-2, -1]), arguments["value"])


@_rule("conv1d conv2d conv3d convolution _convolution _convolution_mode")
def _convolution(x: Value, arguments: Arguments) -> Any:
    """A batched convolution. With one dimension fewer, the input's first would be its channels."""
    channels, _, *kernel = arguments["weight"].dims
    if len(x.dims) != len(kernel) + 2:
        raise ValueError
    if arguments.get("transposed"):
        return _transposed_convolution(x, arguments)
    if isinstance(arguments["padding"], str):
        spatial: list[Size] = [sizes.length() for _ in kernel]
    else:
        steps = (list(arguments[name]) * 3 for name in ("stride", "padding", "dilation"))
        spatial = [
            tracking.windows(size, width, stride, 2 * padding, dilation)
            for size, width, stride, padding, dilation in zip(x.dims[2:], kernel, *steps)
        ]
    return tracking.per_row(x, [channels, *spatial], *_weights(arguments))


@_rule("conv_transpose1d conv_transpose2d conv_transpose3d")
def _transposed_convolution(x: Value, arguments: Arguments) -> Value:
    if len(x.dims) != len(arguments["weight"].dims):
        raise ValueError
    return tracking.per_row(x, [sizes.length() for _ in x.dims[1:]], *_weights(arguments))


def _spatial(count: int, exact: bool) -> Rule:
    """Pooling or resampling of the last dimensions. If `exact`, an argument gives their sizes."""

    def rule(x: Value, arguments: Arguments) -> Value:
        tracking.shared(*_weights(arguments))
        stated = list(arguments.get("output_size") or ()) if exact else []
        target = (stated * count)[:count] or [sizes.length() for _ in range(count)]
        return tracking.resize(x, dict(zip(range(-count, 0), target)))

    return rule


for _count, _mode in enumerate(("linear", "bilinear", "trilinear"), 1):
    for _name in ("max_pool", "avg_pool"):
        RULES[f"{_name}{_count}d"] = _spatial(_count, False)
    for _name in ("adaptive_avg_pool", "upsample_nearest", f"upsample_{_mode}"):
        RULES[f"{_name}{_count}d"] = _spatial(_count, True)
RULES["upsample_bicubic2d"] = _spatial(2, True)


@_rule("lstm gru rnn_tanh rnn_relu")
def _recurrent(x: Value, arguments: Arguments) -> list[Value]:
    if (arguments["train"] and arguments["dropout"]) or len(x.dims) != 3:
        raise ValueError
    batch = 0 if arguments["batch_first"] else 1
    tracking.along(x, [1 - batch, 2])
    tracking.shared(*arguments["params"])
    states = [tracking.along(state, [0, 2]) for state in leaves(arguments["hx"])]
    if any(state.dims[1] != x.dims[batch] for state in states):
        raise UnprovenError("has a state that is not one for each row")
    width = sizes.product([states[0].dims[2], 2 if arguments["bidirectional"] else 1])
    return [tracking.resize(x, {2: width}), *states]


@_rule("_transformer_encoder_layer_fwd")
def _encoder_layer(x: Value, arguments: Arguments) -> Value:
    if arguments["mask"] is not None:
        raise ValueError
    return tracking.per_row(x, x.dims[1:], *_weights(arguments))
