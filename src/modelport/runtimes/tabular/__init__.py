"""Models that take a table: scikit-learn, XGBoost, LightGBM, CatBoost, Treelite and MLflow.

`loading` opens a file as a `TableModel`, whose `Schema` is read from the model itself. `bodies`
parses a request into a `Table`, `rows` gives that the schema's types, and `runtime` merges such
tables and calls the library. pandas is imported only for a request or a model that needs it.
"""
