"""A model or a workflow, as the describe calls show it."""

import asyncio
import contextlib
import json
from datetime import UTC, datetime
from typing import Any

from modelport.core import payload
from modelport.core.errors import ServingError, retrying
from modelport.core.messages import Parameters, Request, Response
from modelport.engine.scheduling.model import ModelVersion
from modelport.engine.workers.worker import Worker, workers_of
from modelport.system import memory
from modelport.torchserve.registry import TorchServeRegistry
from modelport.torchserve.version import RegisteredVersion
from modelport.torchserve.workflows import RegisteredWorkflow

Json = dict[str, Any]

_FIRST_ID = 9000  # TorchServe's are its workers' ports


def of_model(each: RegisteredVersion, registry: TorchServeRegistry) -> Json:
    settings, config, model = each.settings, each.archive.config, each.loaded
    pending = model.stats().pending if model else 0
    capacity = config.job_queue_size or registry.config.job_queue_size
    on_gpu = registry.gpus and config.device_type.lower() != "cpu"
    return {
        "modelName": each.name,
        "modelVersion": each.version,
        "modelUrl": each.source.url,
        "runtime": "python",
        "minWorkers": settings.min_workers,
        "maxWorkers": settings.max_workers,
        "batchSize": settings.batch_size,
        "maxBatchDelay": settings.max_batch_delay,
        "responseTimeout": settings.response_timeout,
        "startupTimeout": settings.startup_timeout,
        "maxRetryTimeoutInSec": config.max_retry_timeout_in_sec,
        "clientTimeoutInMills": config.client_timeout_in_mills,
        "parallelType": config.parallel_type,
        "parallelLevel": config.parallel_level,
        "deviceType": "gpu" if on_gpu else "cpu",
        **({"deviceIds": config.device_ids} if on_gpu and config.device_ids else {}),
        "continuousBatching": config.continuous_batching,
        "useJobTicket": config.use_job_ticket,
        "useVenv": config.use_venv,
        "stateful": config.sequence_batching,
        "sequenceMaxIdleMSec": config.sequence_max_idle_m_sec,
        "sequenceTimeoutMSec": config.sequence_timeout_m_sec,
        "maxNumSequence": config.max_num_sequence,
        "maxSequenceJobQueueSize": config.max_sequence_job_queue_size,
        "loadedAtStartup": each.at_startup,
        "workers": [_worker(worker) for worker in (workers_of(model) if model else ())],
        "jobQueueStatus": {
            "remainingCapacity": max(0, capacity - pending),
            "pendingRequests": pending,
        },
        **({"failure": each.failure} if each.failure else {}),
    }


def worker_id(worker: Worker) -> str:
    return str(_FIRST_ID + worker.number)


def measure_workers(models: list[Json]) -> None:
    """Fill in each worker's `memoryUsage`. Blocks."""
    for worker in (worker for model in models for worker in model["workers"]):
        worker["memoryUsage"] = memory.measure([worker["pid"]]).share


def of_workflow(running: RegisteredWorkflow) -> Json:
    flow = running.workflow
    edges = ", ".join(f"{node}=[{', '.join(children)}]" for node, children in flow.dag.items())
    return {
        "workflowName": flow.name,
        "workflowUrl": running.source.url,
        "minWorkers": flow.defaults.min_workers,
        "maxWorkers": flow.defaults.max_workers,
        "batchSize": flow.defaults.batch_size,
        "maxBatchDelay": flow.defaults.max_batch_delay,
        "workflowDag": f"{{{edges}}}",
    }


async def ask_handler(each: RegisteredVersion, headers: Parameters) -> Json:
    """Return the handler's description of itself, if that is a JSON object."""
    model = await _loaded(each)
    if not model.spec.payload:
        return {}
    responses = asyncio.Queue[Response]()
    parameters = {**headers, "describe": "True"}
    if model.spec.traits.sequence_headers:
        parameters |= {"sequence_id": f"describe-{id(responses)}", "sequence_end": True}
    model.submit(Request([], "", parameters), responses.put_nowait)
    response = await responses.get()
    if response.error is not None:
        raise response.error
    with contextlib.suppress(ValueError):
        if isinstance(value := json.loads(bytes(payload.unwrap(response.outputs or []))), dict):
            return value
    return {}


async def _loaded(each: RegisteredVersion) -> ModelVersion:
    loaded: asyncio.Future[ModelVersion] = asyncio.get_running_loop().create_future()

    def attempt() -> None:
        try:
            loaded.set_result(each.model())
        except ServingError as error:
            loaded.set_exception(error)

    retrying(attempt, lambda cancel: loaded.add_done_callback(lambda _: cancel()))
    return await loaded


def _worker(worker: Worker) -> Json:
    started, launch = datetime.fromtimestamp(worker.started_at, UTC), worker.launch
    return {
        "id": worker_id(worker),
        "startTime": started.isoformat(timespec="milliseconds").replace("+00:00", "Z"),
        "status": "UNLOADING" if worker.stopped_dispatching else "READY",
        "memoryUsage": 0,
        "pid": worker.channel.process.pid,
        "gpu": launch.device_kind == "GPU",
        "gpuUsage": f"gpuId::{launch.gpu}" if launch.device_kind == "GPU" else "N/A",
    }
