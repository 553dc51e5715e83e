"""SageMaker: the container contract, and the runtime API that boto3 calls."""
