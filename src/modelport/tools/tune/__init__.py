"""`modelport tune`: find the settings at which a model serves best."""
