"""HTTP plumbing, beneath every dialect."""
