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
