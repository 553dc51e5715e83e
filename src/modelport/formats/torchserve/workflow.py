"""Read a workflow archive, and describe its graph as an ensemble."""

import graphlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta

from modelport.core import payload
from modelport.core.errors import SetupError, listing
from modelport.formats import documents
from modelport.formats.artifact import Artifact
from modelport.formats.config.config_file import ConfigFile
from modelport.formats.config.schema import ModelConfig
from modelport.formats.torchserve import archive
from modelport.formats.torchserve.errors import NamedError
from modelport.formats.torchserve.model_settings import MAX_WORKERS

_MANIFEST = "WAR-INF/MANIFEST.json"
_Number = Annotated[int, Meta(ge=0, lt=2**31)]
_Workers = Annotated[int, Meta(ge=1, le=MAX_WORKERS)]


class WorkflowNode(msgspec.Struct, frozen=True, rename="kebab"):
    """One node's settings. With no `url` it is a function of the workflow's own handler."""

    url: str = ""
    min_workers: _Workers = 1
    max_workers: _Workers = 1
    batch_size: _Number = 1
    max_batch_delay: _Number = 50
    retry_attempts: _Number = 1
    timeout_ms: _Number = 10_000


class _About(msgspec.Struct, rename="camel"):
    spec_file: str
    workflow_name: str = ""
    handler: str = ""


class _Manifest(msgspec.Struct):
    workflow: _About


class _Spec(msgspec.Struct):
    dag: dict[str, list[str | None] | None]
    models: dict[str, object] | None = None


@dataclass(frozen=True)
class Workflow:
    """An unpacked workflow archive: its nodes, and the graph between them."""

    name: str
    folder: Path
    handler: str
    defaults: WorkflowNode
    nodes: dict[str, WorkflowNode]
    dag: dict[str, list[str]]  # the nodes that each one leads to

    def parents(self, node: str) -> list[str]:
        return [other for other, children in self.dag.items() if node in children]


def read(folder: Path) -> Workflow:
    """Read a workflow. Raises SetupError, or NamedError for a graph that cannot run."""
    folder = archive.top(folder, _MANIFEST)
    path = folder / _MANIFEST
    about = documents.convert(documents.read_json(path), _Manifest, path).workflow
    path = archive.member(folder, about.spec_file)
    spec = documents.convert(documents.parse_yaml(documents.text_of(path), path), _Spec, path)
    models = spec.models or {}
    common = {key: value for key, value in models.items() if not isinstance(value, dict)}
    defaults = documents.convert(common, WorkflowNode, f"{path}: `models`")
    function = WorkflowNode(retry_attempts=defaults.retry_attempts, timeout_ms=defaults.timeout_ms)
    dag = {
        node: list(dict.fromkeys(child for child in children or () if child and child.strip()))
        for node, children in spec.dag.items()
    }
    nodes = {}
    for node in [*dag, *(child for children in dag.values() for child in children)]:
        nodes[node] = function
        if isinstance(stated := models.get(node), dict):
            nodes[node] = documents.convert(
                common | stated, WorkflowNode, f"{path}: model `{node}`"
            )
            if not nodes[node].url:
                raise SetupError(f"{path}: model `{node}` has no `url`")
    workflow = Workflow(about.workflow_name, folder, about.handler, defaults, nodes, dag)
    _check(workflow)
    return workflow


def ensemble(workflow: Workflow, name: str, models: Mapping[str, str]) -> Artifact:
    """Describe it as an ensemble. `models` has the engine's name for each node.

    The first node gets the client's body. Any other gets its parent's response as `body`, or those
    of several parents under their names, and all undecoded. Each last node is an output.
    """
    config = ModelConfig(name=name, platform="ensemble")
    config.input.add(name=payload.RAW, data_type="TYPE_STRING", dims=[1])
    for node in workflow.nodes:
        parents = workflow.parents(node)
        reads = {payload.RAW + (p if len(parents) > 1 else payload.BODY): p for p in parents}
        config.ensemble_scheduling.step.add(
            model_name=models[node],
            input_map=reads or {payload.BODY: payload.RAW},
            output_map={payload.BODY: node},
        )
        if not workflow.dag.get(node):
            config.output.add(name=node, data_type="TYPE_STRING", dims=[1])
    limits = {
        models[node]: (each.retry_attempts, each.timeout_ms / 1000)
        for node, each in workflow.nodes.items()
    }
    folder = workflow.folder
    return Artifact(
        name, 1, "ensemble", folder, config, ConfigFile(folder), folder, step_limits=limits
    )


def _check(workflow: Workflow) -> None:
    first = [node for node in workflow.nodes if not workflow.parents(node)]
    if len(first) != 1:
        message = f"DAG should have only one start node; it has {listing(first)}"
        raise NamedError("InvalidDAG", message)
    try:
        graphlib.TopologicalSorter(workflow.dag).prepare()
    except graphlib.CycleError as error:
        message = f"Not a valid DAG: it has the cycle {' -> '.join(reversed(error.args[1]))}"
        raise NamedError("InvalidDAG", message) from None
