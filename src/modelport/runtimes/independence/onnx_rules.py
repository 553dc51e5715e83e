"""How each ONNX operator treats the rows. One that is not in `RULES` proves nothing."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Callable

from modelport.runtimes.independence import sizes, tracking
from modelport.runtimes.independence.sizes import Size
from modelport.runtimes.independence.tracking import Value
from modelport.runtimes.independence.verdict import DependentError, UnprovenError
from modelport.runtimes.onnx_file import INTEGER_TYPES, Constant, Node


@dataclass(frozen=True)
class Call:
    """A node with what is known of its inputs."""

    node: Node
    inputs: Sequence[Any]  # Values, and None for an optional input that is left out
    version: int  # of the standard operators
    constants: Mapping[str, Constant]

    @property
    def x(self) -> Value:
        first: Value = self.inputs[0]
        return first

    def optional(self, at: int) -> Value | None:
        return self.inputs[at] if at < len(self.inputs) else None

    def numbers(self, name: str, at: int) -> Sequence[Size]:
        """A setting that is an attribute in early versions, and an input in later ones."""
        value = self.optional(at)
        return self.node.integers(name) if value is None else tracking.integers(value)

    def axes(self, at: int) -> list[int]:
        return [tracking.constant(axis) for axis in self.numbers("axes", at)]


# It returns a list with a Value for each output, or one Value for all of them.
Rule = Callable[[Call], Any]
RULES: dict[str, Rule] = {}


def _rule(names: str, domain: str = "") -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update({f"{domain}.{name}".lstrip("."): rule for name in names.split()})
        return rule

    return register


def constant(tensor: Constant) -> Value:
    small = len(tensor.dims) <= 1 and math.prod(tensor.dims) <= tracking.MAX_ITEMS
    items = tensor.integers() if small else None
    return Value(tensor.dims, None if items is None else tuple(items))


@_rule("Constant")
def _constant(call: Call) -> Value:
    node = call.node
    if "value_ints" in node.attributes:
        return tracking.vector(node.integers("value_ints"))
    if "value_int" in node.attributes:
        return Value((), (node.integer("value_int", 0),))
    return Value(()) if "value_float" in node.attributes else constant(node.tensor("value"))


@_rule("""
    Abs Acos Acosh And Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor
    Ceil Celu Clip Cos Cosh Elu Erf Exp Floor Gelu Greater GreaterOrEqual HardSigmoid HardSwish
    IsInf IsNaN LeakyRelu Less LessOrEqual Log Max Mean Min Mish Neg Not Or Pow PRelu Reciprocal
    Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Sum Swish Tan Tanh
    ThresholdedRelu Xor
""")
@_rule("Binarizer CategoryMapper LabelEncoder", "ai.onnx.ml")
@_rule("BiasGelu FastGelu Gelu QuickGelu", "com.microsoft")
def _elementwise(call: Call) -> Value:
    return tracking.broadcast(*filter(None, call.inputs))


@_rule("Add Sub Mul Div Equal")
def _arithmetic(call: Call) -> Value:
    operation = "eq" if call.node.op_type == "Equal" else call.node.op_type.lower()
    return tracking.arithmetic(operation, *call.inputs)


@_rule("Mod")
def _mod(call: Call) -> Value:
    result = tracking.broadcast(*call.inputs)
    a, b = (value.items or () for value in call.inputs)
    known = [item for item in (*a, *b) if isinstance(item, int) and len(a) == len(b) == 1]
    if len(known) == 2 and not call.node.integer("fmod", 0):  # exporters normalise an axis so
        return Value(result.dims, (known[0] % known[1],))
    return result


@_rule("Where")
def _where(call: Call) -> Value:
    condition, a, b = call.inputs
    known = condition.items and all(isinstance(item, int) for item in condition.items)
    if known and a.items and b.items and condition.dims == a.dims == b.dims:
        picked = zip(condition.items, a.items, b.items)
        return Value(a.dims, tuple(yes if chosen else no for chosen, yes, no in picked))
    return tracking.broadcast(*call.inputs)


@_rule("Identity")
def _identity(call: Call) -> Value:
    return call.x


@_rule("Cast CastLike")
def _cast(call: Call) -> Value:
    to = INTEGER_TYPES.get(call.node.integer("to", 0))
    kept = to in ("<i4", "<i8") or (to == "?" and set(call.x.items or [None]) <= {0, 1})
    return call.x if kept else tracking.data(call.x)


@_rule("Dropout")
def _dropout(call: Call) -> Value:
    training = call.optional(2)
    if training is not None and training.items != (0,):
        raise UnprovenError("draws random numbers")
    return tracking.data(call.x)


@_rule("Shape")
def _shape(call: Call) -> Value:
    start, end = call.node.integer("start", 0), call.node.integer("end", len(call.x.dims))
    return tracking.vector(call.x.dims[start:end])


@_rule("ConstantOfShape")
def _constant_of_shape(call: Call) -> Value:
    dims = tracking.integers(call.x)
    fill = call.node.tensor("value").integers() if "value" in call.node.attributes else None
    if fill and len(dims) == 1 and isinstance(dims[0], int) and dims[0] <= tracking.MAX_ITEMS:
        return tracking.vector(fill * dims[0])
    return Value(dims)


@_rule("Range")
def _range(call: Call) -> Value:
    start, end, step = (tracking.integers(value)[0] for value in call.inputs)
    if (start, step) == (0, 1):
        return tracking.arange(end)
    return Value((sizes.derived_length("range", *map(sizes.without_rows, (start, end, step))),))


@_rule("Expand")
def _expand(call: Call) -> Value:
    return tracking.broadcast(call.x, Value(tracking.integers(call.inputs[1])))


@_rule("Tile")
def _tile(call: Call) -> Value:
    return tracking.tile(call.x, tracking.integers(call.inputs[1]))


@_rule("Reshape")
def _reshape(call: Call) -> Value:
    copies = not call.node.integer("allowzero", 0)
    target = enumerate(call.numbers("shape", 1))
    dims = [call.x.dims[at] if copies and not n else n for at, n in target]
    return tracking.reshape(call.x, dims)


@_rule("Flatten")
def _flatten(call: Call) -> Value:
    return tracking.flatten(call.x, 0, call.node.integer("axis", 1), len(call.x.dims))


@_rule("Transpose")
def _transpose(call: Call) -> Value:
    return tracking.permute(call.x, call.node.integers("perm") or range(len(call.x.dims))[::-1])


@_rule("Unsqueeze")
def _unsqueeze(call: Call) -> Value:
    return tracking.unsqueeze(call.x, call.axes(1))


@_rule("Squeeze")
def _squeeze(call: Call) -> Value:
    return tracking.squeeze(call.x, call.axes(1) or tracking.unit_axes(call.x, None))


@_rule("Concat")
def _concat(call: Call) -> Value:
    return tracking.concat(call.inputs, call.node.integer("axis", 1))


@_rule("Split")
def _split(call: Call) -> list[Value]:
    axis, count = call.node.integer("axis", 0), len(call.node.outputs)
    share = sizes.quotient(call.x.dims[axis], count)
    equal = [share if sizes.is_whole(share) else sizes.length() for _ in range(count)]
    return [tracking.resize(call.x, {axis: size}) for size in call.numbers("split", 1) or equal]


@_rule("Slice")
def _slice(call: Call) -> Value:
    starts, ends = call.numbers("starts", 1), call.numbers("ends", 2)
    steps, value = call.numbers("steps", 4) or [1] * len(starts), call.x
    for axis, start, end, step in zip(call.axes(3) or range(len(starts)), starts, ends, steps):
        value = tracking.cut(value, axis, start, end, step)
    return value


@_rule("Pad")
def _pad(call: Call) -> Value:
    tracking.shared(call.optional(2))
    pads, axes = call.numbers("pads", 1), call.axes(3) or range(len(call.x.dims))
    return tracking.pad(call.x, {a: (pads[at], pads[at + len(axes)]) for at, a in enumerate(axes)})


@_rule("Gather")
def _gather(call: Call) -> Value:
    return tracking.take(call.x, call.node.integer("axis", 0), call.inputs[1])


@_rule("GatherElements")
def _gather_elements(call: Call) -> Value:
    return tracking.take_along(call.x, call.node.integer("axis", 0), call.inputs[1])


@_rule("""
    ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd
    ReduceSum ReduceSumSquare
""")
def _reduce(call: Call) -> Value:
    if not call.axes(1) and call.node.integer("noop_with_empty_axes", 0):
        return tracking.data(call.x)
    return tracking.reduce(call.x, call.axes(1), bool(call.node.integer("keepdims", 1)))


@_rule("ArgMax ArgMin")
def _arg_reduce(call: Call) -> Value:
    keep = bool(call.node.integer("keepdims", 1))
    return tracking.reduce(call.x, [call.node.integer("axis", 0)], keep)


@_rule("TopK")
def _top_k(call: Call) -> Value:
    (count,) = call.numbers("", 1) or [call.node.integer("k", 0)]
    return tracking.resize(call.x, {call.node.integer("axis", -1): count})


@_rule("Softmax LogSoftmax Hardmax")
def _softmax(call: Call) -> Value:
    if call.version >= 13:
        return tracking.along(call.x, [call.node.integer("axis", -1)])
    return tracking.along(call.x, range(len(call.x.dims))[call.node.integer("axis", 1) :])


@_rule("LpNormalization")
def _lp_normalization(call: Call) -> Value:
    return tracking.along(call.x, [call.node.integer("axis", -1)])


@_rule("CumSum")
def _cumulative(call: Call) -> Value:
    return tracking.along(call.x, call.axes(1))


@_rule("Trilu")
def _triangle(call: Call) -> Value:
    tracking.shared(call.optional(1))
    return tracking.along(call.x, [-2, -1])


@_rule("LayerNormalization RMSNormalization SimplifiedLayerNormalization")
def _layer_normalization(call: Call) -> list[Value]:
    axes = range(len(call.x.dims))[call.node.integer("axis", -1) :]
    return [tracking.broadcast(tracking.along(call.x, axes), *filter(None, call.inputs[1:]))]


@_rule("SkipLayerNormalization", "com.microsoft")
def _skip_layer_normalization(call: Call) -> list[Value]:
    return [tracking.along(tracking.broadcast(*filter(None, call.inputs)), [-1])]


@_rule("BatchNormalization InstanceNormalization GroupNormalization LRN")
def _channel_normalization(call: Call) -> Value:
    if call.node.integer("training_mode", 0) or len(call.node.outputs) > 1:
        raise DependentError("normalises across rows, as in training")
    return tracking.per_row(call.x, call.x.dims[1:], *call.inputs[1:])


@_rule("MatMul")
def _matmul(call: Call) -> Value:
    return tracking.matmul(*call.inputs)


@_rule("Gemm")
def _gemm(call: Call) -> Value:
    a, b = (
        tracking.permute(value, [1, 0]) if call.node.integer(flag, 0) else value
        for value, flag in zip(call.inputs, ("transA", "transB"))
    )
    return tracking.broadcast(tracking.matmul(a, b), *filter(None, call.inputs[2:]))


@_rule("Einsum")
def _einsum(call: Call) -> Value:
    return tracking.einsum(call.node.text("equation", ""), call.inputs)


def _spatial(call: Call, kernel: Sequence[Size]) -> list[Size]:
    node, count = call.node, len(kernel)
    if node.text("auto_pad", "NOTSET") != "NOTSET" or node.integer("ceil_mode", 0):
        return [sizes.length() for _ in kernel]
    pads = node.integers("pads") or [0] * 2 * count
    strides, dilations = (node.integers(name) or [1] * count for name in ("strides", "dilations"))
    return [
        tracking.windows(size, kernel[at], strides[at], pads[at] + pads[at + count], dilations[at])
        for at, size in enumerate(call.x.dims[2:])
    ]


@_rule("Conv QLinearConv")
def _convolution(call: Call) -> Value:
    weights = call.inputs[1 if call.node.op_type == "Conv" else 3].dims
    return tracking.per_row(call.x, [weights[0], *_spatial(call, weights[2:])], *call.inputs[1:])


@_rule("MaxPool AveragePool LpPool")
def _pool(call: Call) -> list[Value]:
    """MaxPool's second output, which counts through the whole batch, is left unknown."""
    spatial = _spatial(call, call.node.integers("kernel_shape"))
    return [tracking.per_row(call.x, [call.x.dims[1], *spatial])]


@_rule("GlobalAveragePool GlobalMaxPool GlobalLpPool")
def _global_pool(call: Call) -> Value:
    return tracking.per_row(call.x, [call.x.dims[1], *[1] * len(call.x.dims[2:])])


@_rule("ConvTranspose DepthToSpace SpaceToDepth")
def _image_operator(call: Call) -> Value:
    return tracking.per_row(call.x, [sizes.length() for _ in call.x.dims[1:]], *call.inputs[1:])


@_rule("Resize")
def _resize(call: Call) -> Value:
    mode = call.node.text("coordinate_transformation_mode", "")
    if {"axes", "keep_aspect_ratio_policy"} & {*call.node.attributes} or "tf_" in mode:
        raise ValueError
    if (target := call.optional(3)) is not None:
        pairs = enumerate(zip(call.x.dims, tracking.integers(target)))
        return tracking.resize(call.x, {at: new for at, (old, new) in pairs if new != old})
    scales = call.constants[call.node.inputs[2 if call.version > 10 else 1]].floats()
    changes = {at: sizes.length() for at in range(len(call.x.dims)) if (scales or [])[at] != 1}
    return tracking.resize(call.x, changes)


@_rule("LSTM GRU RNN")
def _recurrent(call: Call) -> list[Value]:
    """The first dimension is time, and the second is the batch."""
    if call.node.integer("layout", 0):
        raise ValueError
    time, batch, _ = tracking.along(call.x, [0, 2]).dims
    tracking.shared(*call.inputs[1:4], call.optional(7))
    state = Value((call.inputs[1].dims[0], batch, call.inputs[2].dims[2]))
    if (lengths := call.optional(4)) is not None:
        tracking.broadcast(Value((batch,)), lengths)
    state = tracking.broadcast(state, *filter(None, call.inputs[5:7]))
    tracking.along(state, [0, 2])
    return [Value((time, *state.dims)), state, state]


@_rule("QuantizeLinear DequantizeLinear")
@_rule("QuantizeLinear DequantizeLinear", "com.microsoft")
def _static_quantization(call: Call) -> Value:
    tracking.shared(*call.inputs[1:])
    per_axis = sizes.product(call.inputs[1].dims) != 1
    return tracking.along(call.x, [call.node.integer("axis", 1)] if per_axis else [])


@_rule("DynamicQuantizeLinear")
@_rule("DynamicQuantizeMatMul DynamicQuantizeLSTM", "com.microsoft")
def _dynamic_quantization(call: Call) -> Value:
    raise DependentError("takes one scale from all rows, as dynamic quantisation does")


@_rule("MatMulNBits", "com.microsoft")
def _matmul_of_quantized_weights(call: Call) -> Value:
    tracking.shared(*call.inputs[1:])
    return tracking.resize(call.x, {-1: call.node.integer("N", 0)})


@_rule("Attention", "com.microsoft")
def _attention(call: Call) -> list[Value]:
    """Only with a mask that has the rows as its first dimension, and no past."""
    mask = call.optional(3)
    if any(call.inputs[4:]) or (mask is not None and mask.dims[0] != call.x.dims[0]):
        raise ValueError
    if mask is not None:
        tracking.data(mask)
    return [tracking.per_row(call.x, [call.x.dims[1], sizes.length()], *call.inputs[1:3])]


@_rule("Imputer Normalizer Scaler ZipMap", "ai.onnx.ml")
def _table(call: Call) -> Value:
    """The operators of `ai.onnx.ml` take a vector as the features of one row."""
    if len(call.x.dims) != 2:
        raise UnprovenError("is not given a matrix")
    return tracking.along(call.x, [1])


@_rule("LinearClassifier SVMClassifier TreeEnsembleClassifier", "ai.onnx.ml")
def _classifier(call: Call) -> list[Value]:
    return [tracking.per_row(_table(call), []), tracking.per_row(call.x, [sizes.length()])]


@_rule("LinearRegressor SVMRegressor TreeEnsembleRegressor TreeEnsemble", "ai.onnx.ml")
def _regressor(call: Call) -> Value:
    name = "targets" if call.node.op_type.endswith("LinearRegressor") else "n_targets"
    return tracking.per_row(_table(call), [call.node.integer(name, 1)])


@_rule("OneHotEncoder", "ai.onnx.ml")
def _one_hot_encoder(call: Call) -> Value:
    words = call.node.attributes.get("cats_strings")
    count = len(call.node.integers("cats_int64s") or (words.blobs(9) if words else ()))
    return Value((*tracking.data(call.x).dims, count))


@_rule("ArrayFeatureExtractor", "ai.onnx.ml")
def _feature_extractor(call: Call) -> Value:
    picked = tracking.take(call.x, -1, tracking.reshape(call.inputs[1], [-1]))
    return tracking.unsqueeze(picked, [0]) if len(call.x.dims) == 1 else picked
