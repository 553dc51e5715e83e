"""The flags of `tritonserver` that change nothing here. They are accepted, and named in the log."""

import argparse
import logging

from modelport.cli.values import not_off

log = logging.getLogger(__name__)

_GRPC = """
    allow-grpc grpc-address grpc-port reuse-grpc-port grpc-header-forward-pattern
    grpc-infer-thread-count grpc-infer-allocation-pool-size grpc-max-response-pool-size grpc-use-ssl
    grpc-use-ssl-mutual grpc-server-cert grpc-server-key grpc-root-cert grpc-restricted-protocol
    grpc-infer-response-compression-level grpc-keepalive-time grpc-keepalive-timeout
    grpc-keepalive-permit-without-calls grpc-http2-max-pings-without-data grpc-max-connection-age
    grpc-http2-min-recv-ping-interval-without-data grpc-http2-max-ping-strikes
    grpc-max-connection-age-grace
"""
_OTHERS = """
    id repository-poll-secs model-load-retry-count model-namespacing enable-peer-access
    reuse-http-port http-header-forward-pattern http-thread-count allow-client-shm allow-sagemaker
    sagemaker-address sagemaker-port sagemaker-safe-port-range sagemaker-thread-count
    allow-vertex-ai vertex-ai-port vertex-ai-thread-count vertex-ai-default-model allow-gpu-metrics
    allow-cpu-metrics metrics-interval-ms metrics-config trace-config trace-file trace-level
    trace-rate trace-count trace-log-frequency backend-directory repoagent-directory cache-config
    cache-directory response-cache-byte-size rate-limit rate-limit-resource
    pinned-memory-pool-byte-size cuda-memory-pool-byte-size cuda-virtual-address-size
    min-supported-compute-capability buffer-manager-thread-count host-policy model-load-gpu-limit
"""
_BACKEND_SETTINGS = {
    "default-max-batch-size": None,  # of any backend
    "intra_op_thread_count": "onnxruntime",
    "inter_op_thread_count": "onnxruntime",
}


def add_flags(parser: argparse.ArgumentParser) -> None:
    for name in [*_GRPC.split(), *_OTHERS.split(), "http-restricted-api"]:
        parser.add_argument(f"--{name}", dest=name, help=argparse.SUPPRESS)


def warn(given: argparse.Namespace) -> None:
    def used(names: str) -> list[str]:
        """A feature that is switched off is as asked."""
        values = {name: vars(given)[name] for name in names.split()}
        return [f"--{k}" for k, v in values.items() if v is not None and not_off(v)]

    unused = used(_OTHERS) + [
        f"--backend-config {backend},{name}"
        for (backend, name), _ in given.backend_config
        if name not in _BACKEND_SETTINGS
        or _BACKEND_SETTINGS[name] not in (None, backend or "onnxruntime")
    ]
    if grpc := used(_GRPC):
        log.warning("gRPC is not served, so these flags have no effect: %s", ", ".join(grpc))
    if unused:
        log.warning("These flags are not supported and have no effect: %s", ", ".join(unused))
    if given.model_control_mode != "none":
        log.warning(
            "--model-control-mode %s: models are loaded at start only", given.model_control_mode
        )
