"""`modelport train`: do what the platform does around a job, on plain machines."""
