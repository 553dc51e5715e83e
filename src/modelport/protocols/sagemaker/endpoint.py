"""The settings of a SageMaker endpoint."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Endpoint:
    """What SageMaker's environment variables say about how an endpoint responds."""

    root: Path  # what stands for /opt/ml
    multi_model: bool
    default_model: str  # the one behind /invocations; empty if none is fixed
    ping_mode: str  # ready or live
    inference_type: str  # infer, generate or generate_stream
    default_accept: str  # empty leaves it to the framework
    max_payload_mb: int
    batch: bool  # this is a batch transform job
    selected_outputs: tuple[str, ...]  # of XGBoost
