"""SageMaker inference scripts, and what each container does where a script is silent."""
