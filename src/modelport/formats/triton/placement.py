"""Decide how many instances a model gets, on which devices, with how many threads."""

from dataclasses import dataclass

from modelport.core.errors import SetupError
from modelport.core.runtime_table import RUNTIMES
from modelport.formats.artifact import Artifact, LoadOptions
from modelport.formats.config.schema import Message

_AUTO, _GPU, _CPU, _MODEL = range(4)  # ModelInstanceGroup.Kind


@dataclass(frozen=True)
class Placement:
    """One instance's name and device. `kind` is Triton's: CPU, GPU or MODEL."""

    name: str
    kind: str
    gpu: int
    gpu_required: bool


def place(artifact: Artifact, options: LoadOptions, gpus: int, cores: int) -> list[Placement]:
    """One Placement for each instance. Also writes the outcome into the config, as Triton does."""
    config = artifact.config
    groups = config.instance_group
    if options.instances or options.device:
        del groups[1:]
    if not groups:
        groups.add(name=config.name)
    if options.instances:
        groups[0].count = options.instances
    if options.device:
        kind, _, number = options.device.partition(":")
        groups[0].kind = {"auto": _AUTO, "cpu": _CPU, "gpu": _GPU}[kind]
        groups[0].gpus[:] = [int(number)] if number else []

    if artifact.workers is not None and not options.instances:
        return _spread(groups[0], artifact, options, gpus, cores)

    placements = []
    for index, group in enumerate(groups):
        group.name = group.name or f"{config.name}_{index}"
        required = group.kind == _GPU
        _resolve_kind(group, artifact, gpus, options)
        if group.count < 0:
            raise artifact.config_file.error(
                f"`count` is {group.count}; expected 1 or more", "instance_group", "count"
            )
        if not group.count:  # Triton gives ONNX models two
            is_tritons_onnx = artifact.folder is not None and artifact.runtime == "onnx"
            group.count = 2 if is_tritons_onnx and group.kind == _CPU else 1
        kind = {_GPU: "GPU", _CPU: "CPU", _MODEL: "MODEL"}[group.kind]
        for copy in range(group.count):
            placements += [
                Placement(f"{group.name}_{copy}", kind, gpu, required) for gpu in group.gpus or [0]
            ]
    return placements


def _spread(
    group: Message, artifact: Artifact, options: LoadOptions, gpus: int, cores: int
) -> list[Placement]:
    """Place SageMaker's workers, which are counted over all devices and not on each."""
    required = group.kind == _GPU
    _resolve_kind(group, artifact, gpus, options)
    devices = list(group.gpus)
    count = artifact.workers or len(devices) or cores
    group.count = -(-count // max(1, len(devices)))
    kind = "GPU" if devices else "CPU"
    return [
        Placement(f"{group.name}_{n}", kind, devices[n % len(devices)] if devices else 0, required)
        for n in range(count)
    ]


def _resolve_kind(group: Message, artifact: Artifact, gpus: int, options: LoadOptions) -> None:
    origin = artifact.config_file
    absent = [number for number in group.gpus if not 0 <= number < gpus]
    if group.kind == _AUTO:
        usable = gpus and not absent and RUNTIMES[artifact.runtime].uses_gpu
        group.kind = _GPU if usable else _CPU
        group.gpus[:] = list(group.gpus) if usable else []
    if group.kind not in (_GPU, _CPU, _MODEL):
        raise origin.error(
            f"`kind` is {group.kind}, which is no instance kind", "instance_group", "kind"
        )
    if group.kind != _GPU:
        if group.gpus:
            raise origin.error("only a group of KIND_GPU can list `gpus`", "instance_group", "gpus")
        return
    if not gpus or absent:
        requested = f"GPU {absent[0]}" if absent else "a GPU"
        fact = f"this machine has {gpus}, numbered from 0" if gpus else "this machine has none"
        if options.device:
            raise SetupError(f"--device asks for {requested}, but {fact}")
        message = f"KIND_GPU asks for {requested}, but {fact}; use KIND_CPU, or pass --device cpu"
        raise origin.error(message, "instance_group", "KIND_GPU")
    if artifact.runtime in ("sklearn", "skops"):
        raise SetupError("scikit-learn models run on the CPU only; leave out --device")
    group.gpus[:] = list(group.gpus) or range(gpus)
