"""`modelport bench`: put a load on a model, and report what its clients see."""
