"""Decide whether requests to a table model may be merged."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from modelport.core.spec import Signature, TensorSpec
from modelport.runtimes.batches import Arrays
from modelport.runtimes.independence import estimator_classes, probe, tree_samples, verdict
from modelport.runtimes.independence.estimator_samples import Samples
from modelport.runtimes.tabular import rows, samples
from modelport.runtimes.tabular.model import TableModel
from modelport.runtimes.tabular.schema import INPUT

ROW_WISE = "a file of trees holds no code, and scores each row by itself"
_NARROW = 4096  # values in a row of an output


def decide(model: TableModel, signature: Signature, trial: bool) -> Signature:
    """Return the signature with a verdict. `trial` is that of the Launch."""
    if model.estimator is None:
        return replace(signature, rows_independent=True, batching_reason=ROW_WISE)
    if not trial:
        return signature
    classes = partial(estimator_classes.check, model.estimator)
    return verdict.decide(signature, "its classes show", classes, partial(_probe, model, signature))


def _probe(model: TableModel, signature: Signature) -> None:
    import joblib

    schema, width = model.schema, len(model.schema.features)
    if schema.is_open:
        raise verdict.UnprovenError("it does not list its columns, so it cannot be probed")

    def predict(batch: Arrays, wanted: Sequence[str]) -> Arrays:
        made_up = samples.from_numbers(batch[INPUT], schema)
        return model.predict(rows.as_input(made_up, schema), model.outputs)

    # Trees need many rows before their outputs differ, and a vectorizer's rows are wide.
    is_narrow = all(math.prod((t.dims or ())[1:]) <= _NARROW for t in signature.outputs or ())
    inputs = [TensorSpec(INPUT, "FP64", (-1, width))]
    typical = Samples(model.estimator, width)
    # A forest's threads add their trees up in any order, which changes the last bit.
    with joblib.parallel_backend("sequential"):
        try:
            probe.check(predict, inputs, (32, 512) if is_narrow else (2,), typical)
        except verdict.ConstantError:
            if not is_narrow:
                raise
            leaves = tree_samples.estimator_leaves(model.estimator, width)
            spread = tree_samples.TreeSamples({INPUT: leaves})
            probe.check(predict, inputs, (tree_samples.ROWS,), lambda batch: typical(spread(batch)))
