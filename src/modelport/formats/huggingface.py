"""Hugging Face models: which runtime one needs, and which of its files."""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from modelport.core.errors import SetupError
from modelport.formats.artifact import Artifact, LoadOptions

T = TypeVar("T")

_WEIGHTS = re.compile(r"[^/]*\.safetensors|pytorch_model[^/]*\.bin")
# Gemma's published classes also read images, and `AutoModelForCausalLM` opens them for text.
_GENERATIVE = (
    "ForCausalLM",
    "LMHeadModel",
    *(f"{family}ForConditionalGeneration" for family in ("T5", "Gemma3", "Gemma3n", "Gemma4")),
)
# The same weights for other frameworks, and what training leaves behind.
_UNNEEDED = re.compile(
    r"(onnx|openvino|coreml|original|runs|checkpoint-[0-9]+)/.*|\..*|inference\.py"
    r"|(training_args|openvino[^/]*)\.bin|.*\.(onnx|onnx_data|h5|msgpack|ot|gguf|tflite|pth|pt)"
)
_CODE = re.compile(r"code/.*|.*\.py")
_TEXTS, _REQUESTS = 32, 64  # that an instance writes at once, and embeds at once


def is_model(folder: Path) -> bool:
    try:
        names = [path.name for path in folder.iterdir()]
    except OSError:
        return False
    return _embeds(folder) or (is_listing(names) and "model_type" in _read(folder / "config.json"))


def is_listing(paths: Collection[str]) -> bool:
    described = "config.json" in paths or "modules.json" in paths
    return described and any(map(_WEIGHTS.fullmatch, paths))


def needed(items: Mapping[str, T], url: str, trusted: bool) -> dict[str, T]:
    """Return the files to download of a model on the Hub. Code is among them only if `trusted`."""
    if "code/inference.py" in items:
        if not trusted:
            raise SetupError(
                f"{url} has code of its own, in code/inference.py; "
                "read it, and then pass --trust-remote-code"
            )
        return dict(items)

    def is_needed(path: str) -> bool:
        twin = re.sub(r"pytorch_model[^/]*$", "model.safetensors", path)
        repeated = twin != path and (twin in items or f"{twin}.index.json" in items)
        untrusted = not trusted and _CODE.fullmatch(path)
        return not (repeated or untrusted or _UNNEEDED.fullmatch(path))

    return {path: item for path, item in items.items() if is_needed(path)}


def for_openai(artifact: Artifact, options: LoadOptions) -> Artifact:
    """Give a model that generates or embeds text its runtime. Any other stays a pipeline."""
    folder, script, config = artifact.path, options.script, artifact.config
    architecture = str((_read(folder / "config.json").get("architectures") or [""])[0])
    if not script.task and _embeds(folder):
        runtime, size = "embedding", _REQUESTS
        config.dynamic_batching.SetInParent()
    elif script.task in ("", "text-generation") and architecture.endswith(_GENERATIVE):
        runtime, size = "generation", _TEXTS
        config.sequence_batching.iterative_sequence = True
        config.sequence_batching.oldest.SetInParent()
    else:
        return artifact
    config.backend = runtime
    config.max_batch_size = size if options.max_batch_size is None else options.max_batch_size or 1
    # It batches, so unlike a script it has one worker by default.
    workers, extras = script.workers or None, artifact.extras | {"truncate": options.auto_truncate}
    return replace(
        artifact, runtime=runtime, workers=workers, time_limit=script.timeout, extras=extras
    )


def _embeds(folder: Path) -> bool:
    model_type = _read(folder / "config_sentence_transformers.json").get("model_type")
    return (folder / "modules.json").is_file() and model_type in (None, "SentenceTransformer")


def _read(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}
