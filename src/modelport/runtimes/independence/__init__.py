"""Decide whether requests to a model may be merged into one batch.

A free first dimension need not be a batch: it may be time, or the model may normalise or quantise
across it. Merging would then let one client change another's response. So requests are merged only
if the model's structure shows that rows are independent, and a probe agrees.
"""
