"""A SageMaker artifact that is no Triton repository: a script, or a Hugging Face model."""
