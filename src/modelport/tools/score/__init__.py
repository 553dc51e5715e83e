"""`modelport score`: predict for every row of a file, with no running server."""
