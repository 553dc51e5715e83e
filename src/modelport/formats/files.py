"""Tell what kind of model a file holds, without running any of it."""

import json
from pathlib import Path

from modelport.core.errors import SetupError
from modelport.formats.artifact import Artifact
from modelport.formats.config_file import ConfigFile
from modelport.formats.schema import ModelConfig

_BY_SUFFIX = {
    ".onnx": "onnx",
    ".ort": "onnx",
    ".py": "python",
    ".joblib": "sklearn",
    ".pkl": "sklearn",
    ".pickle": "sklearn",
    ".ubj": "xgboost",
    ".bst": "xgboost",
    ".xgb": "xgboost",
    ".tl": "treelite",
}
_UNSUPPORTED = {
    ".plan": "TensorRT",
    ".engine": "TensorRT",
    ".pb": "TensorFlow",
    ".h5": "Keras",
    ".keras": "Keras",
    ".tflite": "TensorFlow Lite",
}
_BACKENDS = {"onnx": "onnxruntime", "torchscript": "pytorch", "torch_export": "pytorch"}


def versions(path: Path) -> list[Artifact]:
    runtime = recognise(path)
    config = ModelConfig(name=path.stem, backend=_BACKENDS.get(runtime, runtime))
    config.platform = {"onnx": "onnxruntime_onnx", "torchscript": "pytorch_libtorch"}.get(
        runtime, ""
    )
    config.default_model_filename = path.name
    return [Artifact(path.stem, 1, runtime, path, config, ConfigFile(path))]


def recognise(path: Path) -> str:
    """The runtime for a file. Its first bytes count for more than its suffix."""
    try:
        with path.open("rb") as file:
            head = file.read(4096)
    except OSError as error:
        raise SetupError(f"{path} cannot be read: {error.strerror}") from None
    suffix = path.suffix.lower()
    text = head.decode(json.detect_encoding(head), "ignore").lstrip()
    if not head:
        raise SetupError(f"{path} is empty")
    if text.startswith("version https://git-lfs"):
        raise SetupError(
            f"{path} is a Git LFS pointer, not the model; fetch it with `git lfs pull`"
        )
    if suffix in _UNSUPPORTED:
        raise SetupError(
            f"{path} is a {_UNSUPPORTED[suffix]} model, which is not supported; export it to ONNX"
        )
    if suffix == ".py":
        return "python"
    if head.startswith(b"PK\x03\x04") or suffix in (".pt", ".pth", ".pt2"):
        return recognise_torch(path)
    if text.split()[:1] == ["tree"]:
        return "lightgbm"
    if head.startswith(b"binf") or (
        text.startswith("{") and ("learner" in text or '"Config"' in text)
    ):
        return "xgboost"
    if head[0] == 0x80:  # a pickle
        return "sklearn"
    if suffix in _BY_SUFFIX:
        return _BY_SUFFIX[suffix]
    if suffix == ".model" or path.name == "xgboost-model":  # XGBoost's old format has no mark
        return "xgboost"
    raise SetupError(
        f"{path} is not a kind of model that modelport knows; expected ONNX, TorchScript, "
        "torch.export, joblib or pickle, XGBoost, LightGBM, or a .py file"
    )


def recognise_torch(path: Path) -> str:
    import zipfile

    try:
        with zipfile.ZipFile(path) as archive:
            members = ["/" + name for name in archive.namelist()]
    except (zipfile.BadZipFile, OSError):
        raise SetupError(
            f"{path} is not a whole PyTorch archive; "
            "expected a file from torch.jit.save or torch.export.save"
        ) from None

    def holds(*endings: str) -> bool:
        return any(name.endswith(endings) for name in members)

    if holds("/constants.pkl"):
        return "torchscript"
    if any("/aotinductor/" in name for name in members):
        raise SetupError(
            f"{path} is an AOTInductor package, which is not supported; use torch.export.save"
        )
    if holds("/archive_format", "/serialized_exported_program.json"):
        return "torch_export"
    if holds("/data.pkl"):
        raise SetupError(
            f"{path} is from torch.save, which leaves out the model's code; "
            "save it with torch.export.save or torch.jit.save, or load it from a .py model"
        )
    raise SetupError(f"{path} is a zip archive, but not a TorchScript or torch.export model")
