"""The responses of SageMaker's built-in XGBoost algorithm, which serves a model with no script."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

from modelport.content import array_formats, csv_arrays, media_types
from modelport.core.tensor import Array

JSON_LINES = "application/jsonlines"
WRITABLE = (media_types.CSV, media_types.JSON, JSON_LINES, media_types.NPY)
SELECTABLE = (
    *("predicted_label", "labels", "probability", "probabilities"),
    *("raw_score", "raw_scores", "predicted_score"),
)


def write(
    scores: Array, media_type: str, learner: Mapping[str, Any], selected: Sequence[str], batch: bool
) -> bytes | str:
    """`selected` is SAGEMAKER_INFERENCE_OUTPUT. In a `batch` job, rows are otherwise lines."""
    if media_type == media_types.NPY:
        return array_formats.write(scores, media_type)
    values = scores.tolist()
    if selected:
        described = (_describe(value, learner["objective"], learner["classes"]) for value in values)
        rows = [{key: facts.get(key, math.nan) for key in selected} for facts in described]
    elif batch:
        return "".join(f"{value}\n" for value in values)
    elif media_type == media_types.CSV:
        return csv_arrays.write(values)
    else:
        rows = [{"score": value} for value in values]
    if media_type == media_types.JSON:
        return json.dumps({"predictions": rows})
    if media_type == JSON_LINES:
        return "".join(json.dumps(row) + "\n" for row in rows)
    lines = (
        ",".join(f'"{v}"' if isinstance(v, list) else str(v) for v in row.values()) for row in rows
    )
    return "\n".join(lines) + ("\n" if batch else "")


def _describe(score: Any, objective: str, classes: int) -> dict[str, Any]:
    """What can be selected of one row. A key that its objective lacks is NaN in the response."""
    if not objective.startswith(("binary:", "multi:")):
        return {"predicted_score": score}
    each = score if isinstance(score, list) else [1.0 - score, score]
    top = max(score) if isinstance(score, list) else score
    if isinstance(score, list):
        label = score.index(top)
    else:
        threshold = {"binary:logistic": 0.5, "binary:logitraw": 0.0}.get(objective)
        label = score if threshold is None else int(score > threshold)
    facts = {"predicted_label": label, "labels": list(range(classes or 2))}
    facts |= {"raw_score": top, "raw_scores": each}
    if objective in ("binary:logistic", "multi:softprob"):
        facts |= {"probability": top, "probabilities": each}
    return facts
