"""Rows that reach different leaves of a model's trees, for a probe whose outputs were constant."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from modelport.core.tensor import Array
from modelport.runtimes import onnx_file
from modelport.runtimes.batches import Arrays

ROWS = 256  # in a batch of such a probe
_TREES, _LEAVES = 4, 16  # that are used; the second is for each tree
_FIRST_TREES, _FIRST_NODES = 16, 20000  # that are read, since a forest may be very large


class Split(NamedTuple):
    """One node of a tree. Values below the threshold go `low`; for a category, only that one."""

    feature: int
    threshold: float
    low: int
    high: int
    is_category: bool = False


Tree = Mapping[int, Split]  # by the nodes' numbers. The root is 0, and leaves are left out.


class TreeSamples:
    """A `probe.Adjust` that gives floats any magnitude, and most rows the values of a leaf."""

    def __init__(self, leaves: Mapping[str, Array]) -> None:
        self._leaves = leaves  # by the name of the input
        self._random = np.random.default_rng(0)

    def __call__(self, batch: Arrays) -> Arrays:
        for name, array in batch.items():
            if array.dtype.kind == "f":
                array[:] *= 10 ** self._random.uniform(-9, 12, array.shape)
            if len(rows := self._leaves.get(name, ())):
                chosen = self._random.random(len(array)) < 0.75
                array[chosen] = self._random.choice(rows, chosen.sum())
        return batch


def estimator_leaves(model: Any, width: int) -> Array:
    """Return rows that reach different leaves; none behind a step that is no scaler or imputer."""
    model = getattr(model, "best_estimator_", model)
    *before, last = [step for _, step in getattr(model, "steps", [("", model)])]
    scalers = [step for step in before if type(step).__name__ != "SimpleImputer"]
    if not all(type(step).__name__.endswith("Scaler") for step in scalers):
        return np.empty((0, width))
    rows = _leaves(_estimator_trees(last), width)
    for step in scalers[::-1] if len(rows) else ():
        rows = step.inverse_transform(rows)
    return rows


def onnx_leaves(path: str, widths: Mapping[str, int]) -> dict[str, Array] | None:
    """For each input that reaches trees as it is, or scaled. None if the graph has no trees."""
    nodes = onnx_file.read(path)[0].nodes
    forests = [node for node in nodes if node.op_type.startswith("ai.onnx.ml.TreeEnsemble")]
    makers = {node.outputs[0]: node for node in nodes}
    leaves = {}
    for forest in forests[:_FIRST_TREES]:
        name, scalers = forest.inputs[0], []
        while name in makers and makers[name].op_type in ("Cast", "Identity", "ai.onnx.ml.Scaler"):
            scalers += [makers[name].attributes] if "scale" in makers[name].attributes else []
            name = makers[name].inputs[0]
        if name in widths and name not in leaves:
            rows = _leaves(_onnx_trees(forest), widths[name])
            for scaler in scalers:
                rows = rows / scaler["scale"].floats(7) + scaler["offset"].floats(7)
            leaves.update({name: rows} if len(rows) else {})
    return leaves if forests else None


def _leaves(trees: Iterable[Tree], width: int) -> Array:
    used = islice(filter(None, trees), _TREES)
    paths = [path for tree in used for path in islice(_paths(tree), _LEAVES)]
    rows = np.zeros((len(paths), width))
    for row, path in zip(rows, paths):
        for feature, (lower, upper) in path.items():
            if math.isinf(lower):
                row[feature] = upper - abs(upper) - 1
            else:
                row[feature] = lower + abs(lower) + 1 if math.isinf(upper) else (lower + upper) / 2
    return rows.clip(-1e30, 1e30)


def _paths(tree: Tree) -> Iterator[dict[int, tuple[float, float]]]:
    """For each leaf, the range that each feature must be in."""
    pending: list[tuple[int, dict[int, tuple[float, float]]]] = [(0, {})]
    while pending:
        node, ranges = pending.pop()
        if node not in tree:
            yield ranges
            continue
        feature, threshold, low, high, is_category = tree[node]
        lower, upper = ranges.get(feature, (-math.inf, math.inf))
        below = (threshold if is_category else lower, threshold)
        above = (lower if is_category else threshold, upper)
        pending.append((high, ranges if is_category else {**ranges, feature: above}))
        pending.append((low, {**ranges, feature: below}))


def _estimator_trees(model: Any) -> Iterator[Tree]:
    library = type(model).__module__.partition(".")[0]
    if library == "xgboost":
        yield from _xgboost_trees(model.get_booster() if hasattr(model, "get_booster") else model)
    elif library == "lightgbm":
        dump = getattr(model, "booster_", model).dump_model(num_iteration=_TREES)
        yield from (_lightgbm_tree(tree["tree_structure"]) for tree in dump["tree_info"])
    elif hasattr(model, "tree_"):
        nodes = model.tree_
        fields = nodes.feature, nodes.threshold, nodes.children_left, nodes.children_right
        yield _tree(map(Split, *(field[:_FIRST_NODES] for field in fields)))
    elif hasattr(model, "_predictors"):  # HistGradientBoosting, which puts categories first
        flags, width = model.is_categorical_, model.n_features_in_
        columns = range(width) if flags is None else np.argsort(~flags, kind="stable")
        for predictor, *_ in model._predictors:
            yield {
                at: Split(columns[n["feature_idx"]], n["num_threshold"], n["left"], n["right"])
                for at, n in enumerate(predictor.nodes)
                if not (n["is_leaf"] or n["is_categorical"])
            }
    else:
        members = getattr(model, "estimators_", ())
        for member in members.flat if isinstance(members, np.ndarray) else members:
            yield from _estimator_trees(member)


def _tree(nodes: Iterable[Split]) -> Tree:
    return {at: split for at, split in enumerate(nodes) if split.low > 0}


def _xgboost_trees(booster: Any) -> Iterator[Tree]:
    model = json.loads(booster.save_raw("json"))["learner"]["gradient_booster"]
    for tree in model.get("gbtree", model)["model"].get("trees", ()):
        keys = "split_indices", "split_conditions", "left_children", "right_children"
        nodes = list(map(Split, *(tree[key] for key in keys)))
        for at, start in zip(tree["categories_nodes"], tree["categories_segments"]):
            feature, _, left, right, _ = nodes[at]
            nodes[at] = Split(feature, tree["categories"][start], right, left, True)
        yield _tree(nodes)


def _lightgbm_tree(root: Mapping[str, Any]) -> Tree:
    nodes, tree = [root], {}
    for at, node in enumerate(nodes):
        if "split_feature" in node:
            threshold = float(str(node["threshold"]).partition("||")[0])
            children, is_category = (len(nodes), len(nodes) + 1), node["decision_type"] == "=="
            tree[at] = Split(node["split_feature"], threshold, *children, is_category)
            nodes.extend([node["left_child"], node["right_child"]])
    return tree


def _onnx_trees(forest: onnx_file.Node) -> Iterable[Tree]:
    if not {"nodes_treeids", "nodes_values"} <= forest.attributes.keys():
        return ()
    lists = {name[6:]: item.head(_FIRST_NODES) for name, item in forest.attributes.items()}
    keys = "treeids", "nodeids", "featureids", "truenodeids", "falsenodeids"
    trees: dict[int, dict[int, Split]] = {}
    for mode, threshold, tree, node, feature, yes, no in zip(
        lists["modes"].texts(9), lists["values"].floats(7), *(lists[k].integers(8) for k in keys)
    ):
        if mode != "LEAF":
            low, high = (no, yes) if mode.endswith(("GT", "GTE", "NEQ")) else (yes, no)
            is_category = mode.endswith(("_EQ", "_NEQ"))
            trees.setdefault(tree, {})[node] = Split(feature, threshold, low, high, is_category)
    return trees.values()
