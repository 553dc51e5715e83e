"""Steps as users write them for their pipelines. A copy of this file lies beside the models."""

from sklearn.base import BaseEstimator, TransformerMixin


def months(frame):
    return frame.apply(lambda column: column.dt.month).fillna(0)


class Cleaner(TransformerMixin, BaseEstimator):
    """It keeps no names, so the pipeline that it begins lists no columns."""

    def fit(self, frame, target=None):
        return self

    def transform(self, frame):
        frame = frame.assign(weekday=frame["signed up"].dt.dayofweek.fillna(-1))
        return frame.drop(columns="signed up")


def lower_each(texts):
    return [text.lower() for text in texts]


def lower_series(texts):
    return texts.str.lower()


def lengths(texts):
    return texts.str.len().to_frame()


def lower_columns(frame):
    return frame.apply(lambda column: column.str.lower())


def as_text(frame):
    return frame.astype(str)


def text_lengths(frame):
    return frame.astype(str).map(len)


class PlanCodes(TransformerMixin, BaseEstimator):
    """It passes every column on, so the step after it refuses any that it was not fitted on."""

    def fit(self, frame, target=None):
        return self

    def transform(self, frame):
        return frame.assign(plan=frame.plan.map({"free": 0, "pro": 1}))
