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
    settings, given, pool = each.settings, each.archive.config, each.scheduler
    pending = pool.stats().pending if pool else 0
    room = given.job_queue_size or registry.config.job_queue_size
    on_gpu = registry.gpus and given.device_type.lower() != "cpu"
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
        "maxRetryTimeoutInSec": given.max_retry_timeout_in_sec,
        "clientTimeoutInMills": given.client_timeout_in_mills,
        "parallelType": given.parallel_type,
        "parallelLevel": given.parallel_level,
        "deviceType": "gpu" if on_gpu else "cpu",
        **({"deviceIds": given.device_ids} if on_gpu and given.device_ids else {}),
        "continuousBatching": given.continuous_batching,
        "useJobTicket": given.use_job_ticket,
        "useVenv": given.use_venv,
        "stateful": given.sequence_batching,
        "sequenceMaxIdleMSec": given.sequence_max_idle_m_sec,
        "sequenceTimeoutMSec": given.sequence_timeout_m_sec,
        "maxNumSequence": given.max_num_sequence,
        "maxSequenceJobQueueSize": given.max_sequence_job_queue_size,
        "loadedAtStartup": each.at_startup,
        "workers": [_worker(instance) for instance in (workers_of(pool) if pool else ())],
        "jobQueueStatus": {"remainingCapacity": max(0, room - pending), "pendingRequests": pending},
        **({"failure": each.failure} if each.failure else {}),
    }


def worker_id(instance: Worker) -> str:
    return str(_FIRST_ID + instance.number)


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
    answers = asyncio.Queue[Response]()
    given = {**headers, "describe": "True"}
    if model.spec.traits.sequence_headers:
        given |= {"sequence_id": f"describe-{id(answers)}", "sequence_end": True}
    model.submit(Request([], "", given), answers.put_nowait)
    response = await answers.get()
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


def _worker(instance: Worker) -> Json:
    born, launch = datetime.fromtimestamp(instance.started_at, UTC), instance.launch
    return {
        "id": worker_id(instance),
        "startTime": born.isoformat(timespec="milliseconds").replace("+00:00", "Z"),
        "status": "UNLOADING" if instance.stopped_dispatching else "READY",
        "memoryUsage": 0,
        "pid": instance.channel.process.pid,
        "gpu": launch.kind == "GPU",
        "gpuUsage": f"gpuId::{launch.gpu}" if launch.kind == "GPU" else "N/A",
    }
