"""`modelport replay`: send recorded requests to two servers, and compare the responses."""
