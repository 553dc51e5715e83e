"""Read the features that XGBoost, LightGBM and CatBoost store in a model."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from functools import cache, lru_cache
from itertools import accumulate
from typing import Any, Callable

import numpy as np

from modelport.core.errors import SetupError, clip, listing
from modelport.runtimes.tabular.schema import Feature, unnamed

LIBRARIES = ("xgboost", "lightgbm", "catboost")
_TRUTH_WORDS = ("True", "False", "true", "false", "TRUE", "FALSE")


def library_of(model: Any) -> str:
    """The boosting library that a model's class or one of its bases is from, or nothing."""
    modules = (cls.__module__.partition(".")[0] for cls in type(model).__mro__)
    return next((module for module in modules if module in LIBRARIES), "")


def read(model: Any) -> list[Feature]:
    """Return the features of a booster, or of an estimator around one."""
    library = library_of(model)
    if library == "xgboost":
        return _xgboost(model.get_booster() if hasattr(model, "get_booster") else model)
    if library == "lightgbm":
        return _lightgbm(getattr(model, "booster_", model))
    return _catboost(model)


def _numbers(names: Sequence[str]) -> list[Feature]:
    return [Feature(str(name), "number") for name in names]


def _catboost(model: Any) -> list[Feature]:
    features = _numbers(model.feature_names_)
    for at in model.get_cat_feature_indices():
        features[at].type, features[at].is_hashed = "text", True
    for at in model.get_text_feature_indices():
        features[at].type = "text"
    for at in model.get_embedding_feature_indices():
        features[at].type = "any"
    if not model.get_embedding_feature_indices():  # for which there is no made-up value
        for at in model.get_cat_feature_indices():
            features[at].knows = knows = _category_probe(model, features, at)
            features[at].words = list(filter(knows, _TRUTH_WORDS))
    return features


def _category_probe(model: Any, features: list[Feature], at: int) -> Callable[[str], bool]:
    """A function that tells whether CatBoost was fitted on a word. It stores only their hashes.

    A word that it knows gives another score than one that it cannot know.
    """
    import catboost

    @lru_cache(maxsize=4096)
    def knows(word: str) -> bool:
        rows = np.array([["" if f.type == "text" else 0.0 for f in features]] * 2, object)
        rows[:, at] = ["no such category", word]
        unknown, score = catboost.CatBoost.predict(model, rows, "RawFormulaVal", thread_count=1)
        return bool(np.any(score != unknown))

    return knows


def _xgboost(booster: Any) -> list[Feature]:
    features = _numbers(booster.feature_names or unnamed(booster.num_features()))
    categorical = [at for at, code in enumerate(booster.feature_types or ()) if code == "c"]
    if not categorical:
        return features
    trees = json.loads(booster.save_raw("json"))["learner"]["gradient_booster"]
    stored = trees.get("gbtree", trees)["model"].get("cats", {}).get("enc")  # since XGBoost 3.1
    for at in categorical:
        feature = features[at]
        if not stored:  # with no names, it was fitted on an array of the codes themselves
            feature.lacks_names = bool(booster.feature_names)
            continue
        values = stored[at]["values"]
        if "offsets" in stored[at]:
            data = np.array(values).astype(np.uint8).tobytes()
            values = _xgboost_words(feature, data, stored[at])
        feature.learn_categories(values)
        feature.is_coded, feature.takes_unknown = True, False
    return features


def _xgboost_words(feature: Feature, data: bytes, stored: dict[str, Any]) -> list[str]:
    spans = list(zip(stored["offsets"], stored["offsets"][1:]))
    if data.isascii() or not _xgboost_counts_characters():
        return [data[start:end].decode() for start, end in spans]
    text = data.decode(errors="ignore")
    words = [text[start:end] for start, end in spans]
    starts = accumulate((len(word.encode()) for word in words), initial=0)
    for at, (first_byte, (start, end)) in enumerate(zip(starts, spans)):
        if end > len(text):
            known = data[first_byte:] if start <= len(text) else b""
            feature.damaged[at] = end - start, known
            words[at] = _completed(known, end - start, chr(0x4E00 + at % 0x5000))
    return words


def _completed(start: bytes, length: int, filler: str) -> str:
    """Some name that XGBoost would have stored as these bytes."""
    endings = (b"\xa0" * count for count in range(4))
    texts = ((start + ending).decode(errors="replace") for ending in endings)
    return next((text for text in texts if "\ufffd" not in text), "").ljust(length, filler)


@cache
def _xgboost_counts_characters() -> bool:
    """XGBoost 3.1 and 3.2 take the names' lengths in characters for their lengths in bytes.

    So the last names of a column that has letters outside ASCII are cut off in the model.
    """
    import pandas as pd
    import xgboost

    matrix = xgboost.DMatrix(
        pd.DataFrame({"x": pd.Categorical(["é"])}), [0], enable_categorical=True, nthread=1
    )
    model = json.loads(xgboost.train({"nthread": 1}, matrix, 1).save_raw("json"))
    return bool(model["learner"]["gradient_booster"]["model"]["cats"]["enc"][0]["offsets"][1] == 1)


def _lightgbm(booster: Any) -> list[Feature]:
    """LightGBM stores a list for each pandas category, but not which column that was."""
    features, lists = _numbers(booster.feature_name()), booster.pandas_categorical or []
    if not lists:
        return features
    text = booster.model_to_string(num_iteration=1)
    ranges = _line(text, "feature_infos=").split()
    marked = {at for at, seen in enumerate(ranges) if seen != "none" and seen[0] != "["}
    marked |= set(map(int, re.findall(r"\b\d+\b", _line(text, "[categorical_feature: ", "]"))))
    for values, indices in zip(lists, _possible_columns(lists, ranges, marked)):
        if len(indices) == 1:
            features[indices[0]].learn_categories(values)
            features[indices[0]].is_coded = True
        elif all(map(_is_a_word, values)):  # the column that has such words in a request is it
            for aliases in (features[at].aliases for at in indices):
                for code, word in enumerate(values):
                    aliases[word] = code if aliases.get(word, code) == code else -1
        elif values != list(range(len(values))):
            names = clip(listing(features[at].name for at in indices), 200)
            raise SetupError(
                f"it has the categories {clip(values)}, and does not say which of {names} they "
                "belong to; fit it with that column unordered, or as plain numbers"
            )
    return features


def _is_a_word(value: Any) -> bool:
    return isinstance(value, str) and not re.fullmatch(r"[-+\s\d.]+|true|false", value, re.I)


def _line(text: str, start: str, end: str = "") -> str:
    match = re.search(f"^{re.escape(start)}(.*){re.escape(end)}$", text, re.MULTILINE)
    return match[1] if match else ""


def _possible_columns(
    lists: list[list[Any]], ranges: list[str], marked: set[int]
) -> list[list[int]]:
    """For each list, the columns that it can belong to, given that the lists are in their order.

    `marked` columns are LightGBM's categorical features. An ordered category is not among them,
    and is told by values that run from 0 to its last code, or else by values within those.
    """
    largest = list(map(_largest_code, ranges))

    def fits(at: int, size: int, is_exact: bool) -> bool:
        is_free = not is_exact or at in marked or ranges[at] == "none"
        return largest[at] < size if is_free else ranges[at] == f"[0:{size - 1}]"

    def reachable(order: slice, is_exact: bool, skips_marked: bool) -> list[set[int]]:
        """For each list, where it can be once all lists before it have a place."""
        sizes = [len(values) for values in lists][order]
        options: list[set[int]] = [set() for _ in sizes]
        placed = {0}  # how many lists may have a place so far
        for at in range(len(ranges))[order]:
            taken = {n for n in placed if n < len(sizes) and fits(at, sizes[n], is_exact)}
            for n in taken:
                options[n].add(at)
            skipped = placed if skips_marked or at not in marked else set()
            placed = {n + 1 for n in taken} | skipped
        return options[order] if len(sizes) in placed else []

    # A plain column of numbers may have been named as categorical too, so that is tried last.
    for rules in ((True, False), (False, False), (True, True), (False, True)):
        if forward := reachable(slice(None), *rules):
            backward = reachable(slice(None, None, -1), *rules)
            return [sorted(a & b) for a, b in zip(forward, backward)]
    raise SetupError("its `pandas_categorical` lists fit none of its features")


def _largest_code(seen: str) -> float:
    """Return the largest code in a column's `feature_infos`; infinite if they cannot be codes."""
    if seen == "none":  # the column was constant
        return -1
    values = [float(value) for value in seen.strip("[]").split(":")]
    are_codes = seen[0] != "[" or all(value >= 0 and value.is_integer() for value in values)
    return max(values) if are_codes else float("inf")
