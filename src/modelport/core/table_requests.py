"""The parameters that the server and the runtime of a table model exchange.

Such a model has the trait `table`. Its request is tensors (one matrix, or one for each column), or
a body as the client sent it, which the worker parses. Clients cannot send these parameters.
"""

from __future__ import annotations

BODY = ":table"  # the name of the BYTES tensor that holds a body
NULL = b"\xff"  # in a BYTES tensor: a missing value. No UTF-8 text has this byte

# Parameters of a request.
MEDIA_TYPE, CHARSET = ":media_type", ":charset"  # of a body
CONTENT_TYPE = ":content_type:"  # before an input's name: MLServer's content type for that input
PLAIN = ":plain"  # its response will be a plain body, and not v2's tensors
ROUTE = ":route"  # where MLflow's form of response is possible: `invocations` or `predictions`
# From `modelport score`, whose bodies are the parts of one file.
ROWS_BEFORE, LINES_BEFORE = ":rows_before", ":lines_before"
CSV_LAYOUT = ":csv_layout"  # that of the whole file, as JSON
KEPT = ":kept"  # the names of the columns that it copies, as JSON

# A parameter of a response, and its values.
FORM = ":form"
MLFLOW = "mlflow"  # the outputs go into `{"predictions": ...}`
JSON_TEXT = "json"  # the only output is the response's body
