"""Run a SageMaker training job. It imports no framework, and little else."""
