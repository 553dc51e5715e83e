"""What the console shows, in plain values. Counts only grow; the page takes their differences."""

import time
from dataclasses import asdict
from typing import Any

import msgspec

import modelport
from modelport.codecs import model_routes, openai, preprocessing
from modelport.core import versions
from modelport.core.errors import SetupError
from modelport.core.spec import ModelSpec
from modelport.engine.engine import Engine
from modelport.engine.scheduling.model import ModelVersion
from modelport.engine.workers.worker import workers_of
from modelport.telemetry.statistics import LATENCY_BOUNDS

Json = dict[str, Any]


def overview(engine: Engine, manages: bool, reads_log: bool) -> Json:
    """Return the state. Errors may quote other clients' inputs, so they need `reads_log`."""
    models: dict[str, Json] = {}
    for (name, version, state, reason), model in engine.states():
        if state is None and not manages and engine.on_demand is None:
            continue
        models.setdefault(name, {"name": name, "failure": engine.failure(name), "versions": []})
        if state is not None:
            shown = version and versions.parse(engine.version_name(name, version))
            row = {"version": shown, "state": state, "reason": reason}
            models[name]["versions"].append(row | (_counters(model) if model else {}))
    return {
        "version": modelport.__version__,
        "clock": time.monotonic(),
        "on_demand": engine.on_demand is not None,
        "controls": manages and engine.mode == "explicit",
        "latency_bounds_ms": [ns / 1e6 for ns in LATENCY_BOUNDS],
        "models": list(models.values()),
        "errors": list(map(asdict, engine.request_log.recent_errors)) if reads_log else None,
    }


def card(spec: ModelSpec) -> Json:
    """All that a form for the model needs."""
    inputs = [
        {"name": t.name, "datatype": t.datatype, "shape": spec.shape_of(t), "optional": t.optional}
        for t in (spec.inputs or {}).values()
    ]
    return {
        "name": spec.name,
        "inputs": inputs if spec.inputs is not None else None,
        "payload": spec.payload,
        "streams": spec.streams,
        "sequences": model_routes.keeps_sequences(spec),
        "openai": [api.field for api in openai.APIS if api.field in spec.traits.openai],
        "images": msgspec.to_builtins(_images(spec)),
    }


def _images(spec: ModelSpec) -> Json:
    """The steps that may prepare an image: the model's own, or why not, and the presets."""
    published, problem = None, None
    try:
        if text := preprocessing.published(spec.config):
            published = preprocessing.parse(text)
    except SetupError as error:
        problem = str(error)
    return {"own": published, "problem": problem, "presets": preprocessing.PRESETS}


def _counters(model: ModelVersion) -> Json:
    stats = model.stats()
    return {
        "platform": model.spec.platform,
        "workers": [
            {"pid": each.pid(), "device": each.launch.device_kind} for each in workers_of(model)
        ],
        "restarts": stats.restarts,
        "queued": stats.pending,
        "answered": stats.request.count,
        "failed": sum(stats.failures.values()),
        "latencies": list(stats.request.counts),
        "rows": stats.rows,
        "batches": stats.execution.count,
    }
