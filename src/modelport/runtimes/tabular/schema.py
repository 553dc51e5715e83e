"""The columns that a model was fitted on."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import Any, Callable

import numpy as np

from modelport.content.csv_layout import MISSING

INPUT = "input"  # the name of the tensor that holds all columns
_MAX_SHOWN = 1000  # categories of one feature, in metadata
_DATATYPES = {"number": "FP64", "integer": "INT64", "boolean": "BOOL", "any": None}


@dataclass
class Feature:
    """One column of a model's input."""

    name: str
    # number, integer, boolean, text or datetime; `any` where only the user's own code knows
    type: str = "any"
    categories: list[Any] = field(default_factory=list)  # for `any`: what a later step has seen
    required: bool = True  # False if the model drops it
    is_optional: bool = False  # by an MLflow signature; it is missing if it is left out
    missing: Any = math.nan  # what stood for a missing value in training
    takes_unknown: bool = True  # whether a value outside `categories` is no error
    is_coded: bool = False  # it was a pandas category, and the model reads its codes
    dtype: Any = None  # the numpy type that the model needs, where that is not the usual one
    is_hashed: bool = False  # CatBoost takes any text or integer as a category
    words: list[str] = field(default_factory=list)  # some that its vectorizer or CatBoost knows
    # For a number that may have been an ordered category in LightGBM: each word's code.
    aliases: dict[str, int] = field(default_factory=dict)
    # Categories whose names XGBoost has stored only in part: each one's length and first bytes.
    damaged: dict[int, tuple[int, bytes]] = field(default_factory=dict)
    knows: Callable[[str], bool] | None = None  # whether CatBoost was fitted on a category
    lacks_names: bool = False  # it is a category, but the model has stored only codes

    def learn_categories(self, values: list[Any]) -> None:
        """Take the categories of an encoder or a booster, and the type that they show."""
        self.categories = [value for value in values if not is_missing(value)]
        if any(value is None for value in values):
            self.missing = None
        types = {_type_of(value) for value in self.categories}
        self.type = "number" if types <= {"number", "integer"} else "any"
        self.type = types.pop() if len(types) == 1 else self.type

    @cached_property
    def codes(self) -> dict[Any, int]:
        return {value: at for at, value in enumerate(self.categories) if at not in self.damaged}

    @cached_property
    def spellings(self) -> dict[str, Any]:
        """Each category by its text without outer spaces, where that text is of no other."""
        by_text: dict[str, list[Any]] = {}
        for value in self.codes:
            by_text.setdefault(str(value).strip(), []).append(value)
        return {text: values[0] for text, values in by_text.items() if len(values) == 1}

    @cached_property
    def missing_words(self) -> set[str]:
        """The spellings of a missing value that are categories here, in some letter case."""
        known = {text.casefold() for text in self.spellings}
        return {word for word in MISSING if word.casefold() in known}

    @cached_property
    def has_float32_categories(self) -> bool:
        """Whether they were widened from float32, as 0.699999988079071 was from 0.7."""
        if self.type != "number" or not self.categories:
            return False
        narrow = np.array(self.categories, np.float32)
        return narrow.tolist() == self.categories != [float(str(value)) for value in narrow]

    @cached_property
    def has_numeric_words(self) -> bool:
        """Whether a category is a text such as `01234`."""
        words = (value for value in self.categories if isinstance(value, str))
        return any(word.strip().lstrip("-").replace(".", "", 1).isdigit() for word in words)

    @cached_property
    def has_long_integers(self) -> bool:
        """Whether it is looked up among integers that a float cannot tell apart."""
        is_looked_up = self.type == "integer" and (self.is_coded or self.dtype is object)
        return is_looked_up and any(abs(value) > 2**53 for value in self.categories)

    @property
    def is_plain_number(self) -> bool:
        return self.type == "number" and not (self.categories or self.aliases or self.dtype)

    @property
    def shown_type(self) -> str:
        """Its type as a client sees it."""
        return "category code" if self.lacks_names else "any" if self.aliases else self.type

    @property
    def datatype(self) -> str | None:
        """That of its tensor in the model's metadata."""
        return _DATATYPES.get("any" if self.aliases else self.type, "BYTES")

    def describe(self) -> dict[str, Any]:
        described: dict[str, Any] = {"name": self.name, "type": self.shown_type}
        if not self.required or self.is_optional:
            described["required"] = False
        if self.categories:
            described["categories"] = [plain(value) for value in list(self.codes)[:_MAX_SHOWN]]
            described["category_count"] = len(self.categories)
        return described


class Form(Enum):
    """What a model's `predict` is given."""

    MATRIX = auto()  # with the code of each pandas category
    FRAME = auto()
    TEXTS = auto()
    SERIES = auto()  # texts in a pandas Series, for a user's own step
    RECORDS = auto()  # a dict for each row, as a DictVectorizer takes


@dataclass
class Schema:
    """A model's features in its own order, and the form in which it takes them."""

    features: list[Feature]
    is_named: bool
    form: Form = Form.MATRIX
    # The model does not list its columns, so it gets a request's own, and `features` has only some.
    is_open: bool = False
    has_column_inputs: bool = False  # its metadata has an input for each column
    takes_other_columns: bool = True  # if it is open: whether it predicts beside unknown ones
    takes_empty_row: bool = True  # whether it predicts for a row whose values are all missing

    @cached_property
    def names(self) -> list[str]:
        return [feature.name for feature in self.features]

    @cached_property
    def is_numeric(self) -> bool:
        """Whether a matrix of floats is all that it needs."""
        return not self.is_open and all(feature.is_plain_number for feature in self.features)

    @cached_property
    def description(self) -> dict[str, Any]:
        """As the server gets it, in the model's trait. A CSV's layout is found by it."""
        features = [feature.describe() for feature in self.features]
        return {"features": features, "named": self.is_named, "open": self.is_open}


def unnamed(width: int) -> list[str]:
    return [str(at) for at in range(width)]


def is_missing(value: Any) -> bool:
    if value is None or type(value).__name__ in ("NAType", "NaTType"):
        return True
    return isinstance(value, (float, np.floating, np.datetime64)) and bool(value != value)


def plain(value: Any) -> Any:
    """A category or a class as JSON has it."""
    if _type_of(value) == "datetime":
        return value.isoformat() if hasattr(value, "isoformat") else str(value)
    value = value.item() if isinstance(value, np.generic) else value
    is_json = isinstance(value, (str, int)) or (isinstance(value, float) and math.isfinite(value))
    return value if is_json else str(value)


def _type_of(value: Any) -> str:
    if isinstance(value, str):
        return "text"
    if isinstance(value, (bool, np.bool_)):
        return "boolean"
    if isinstance(value, (int, np.integer)):
        return "integer"
    if isinstance(value, (float, np.floating)):
        return "number"
    return "datetime" if isinstance(value, np.datetime64) or hasattr(value, "hour") else "any"
