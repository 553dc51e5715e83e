"""Read what sentence-transformers would do around a model, from the model's own files.

Every setting is either understood or an UnsupportedExportError, so none is dropped in silence.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from modelport.core.errors import clip
from modelport.runtimes.retrieval.encoder import UnsupportedExportError

# transformers rebuilds most tokenizers from a vocabulary. These come out as in tokenizer.json.
_TOKENIZERS = (
    "Bert",
    "DistilBert",
    "Electra",
    "MPNet",
    "Roberta",
    "XLMRoberta",
    "PreTrained",
    "TokenizersBackend",
)
# By the field of BERT's normalizer: its key in tokenizer_config.json, and its default there.
_NORMALIZER = {
    "lowercase": ("do_lower_case", True),
    "strip_accents": ("strip_accents", None),
    "handle_chinese_chars": ("tokenize_chinese_chars", True),
}
_OWN = "sentence_transformers."
_POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
}
_POOLING_SIZES = ("word_embedding_dimension", "embedding_dimension")
_ACTIVATIONS = {"Identity": False, "Sigmoid": True}


class Settings:
    """The settings of a model's first module, and the names of the others."""

    def __init__(self, folder: Path, task: str, output: tuple[str, str]) -> None:
        """`output` is the name of the model's output, and that of the module's."""
        self.folder = folder
        self.config = _read(folder / "config.json")
        self.tokenizer = _read(folder / "tokenizer_config.json")
        self.library = _read(folder / "config_sentence_transformers.json")
        listed = _read(folder / "modules.json") or [{"type": _OWN + "Transformer", "path": ""}]
        self.modules = [(_class_name(item["type"]), item["path"]) for item in listed]
        _require(self.modules[0] == ("Transformer", ""), "its first module is no plain Transformer")
        file = min(
            folder.glob("sentence_*_config.json"), default=folder / "sentence_bert_config.json"
        )
        module = _read(file)
        length = module.pop("max_seq_length", None)
        usual = {
            "transformer_task": task,
            "modality_config": {"text": {"method": "forward", "method_output_name": output[0]}},
            "module_output_name": output[1],
        }
        _require_usual(file, module, usual)
        positions = self.config.get("max_position_embeddings", -1)
        limits = (
            self.tokenizer.get("model_max_length", 2**20),
            positions if positions > 0 else 2**20,
        )
        self.max_length = int(length or min(limits))
        prompts = self.library.get("prompts") or {}
        self.prompt: str = prompts.get(self.library.get("default_prompt_name")) or ""

    @property
    def gives_token_types(self) -> bool:
        """Whether transformers would tell the model which text of a pair each token is from."""
        if names := self.tokenizer.get("model_input_names"):
            return "token_type_ids" in names
        return str(self.tokenizer.get("tokenizer_class")).startswith(("Bert", "Electra"))

    def check_tokenizer(self, normalizer: Any) -> None:
        """Raise unless transformers would make the same tokenizer as tokenizer.json describes."""
        given = self.tokenizer
        name = given.get("tokenizer_class") or "unnamed"
        kind = name.removesuffix("Fast").removesuffix("Tokenizer")
        _require(kind in _TOKENIZERS, f"its tokenizer is a {clip(name)}")
        sides = given.get("padding_side", "right"), given.get("truncation_side", "right")
        _require(sides == ("right", "right"), "its tokenizer pads or cuts on the left")
        is_changed = bool(given.get("add_prefix_space") or given.get("split_special_tokens"))
        if kind in ("Bert", "DistilBert", "Electra", "MPNet"):
            found = [getattr(normalizer, key, "") for key in _NORMALIZER]
            is_changed |= found != [given.get(*each) for each in _NORMALIZER.values()]
        _require(not is_changed, "its tokenizer_config.json differs from its tokenizer.json")

    def pooling(self) -> tuple[str, bool]:
        """Return an embedding model's mode of pooling, and whether it normalizes."""
        names = [name for name, _ in self.modules[1:]]
        known = names in (["Pooling"], ["Pooling", "Normalize"])
        _require(known, f"it has the modules {clip(', '.join(names))}")
        file = self.folder / self.modules[1][1] / "config.json"
        given = {k: v for k, v in _read(file).items() if k not in _POOLING_SIZES}
        modes = [mode for flag, mode in _POOLING_FLAGS.items() if given.pop(flag, False)]
        mode = given.pop("pooling_mode", modes[0] if len(modes) == 1 else modes or "mean")
        _require(mode in list(_POOLING_FLAGS.values()), f"it pools by {clip(mode)}")
        has_prompt = given.pop("include_prompt", True)
        _require(has_prompt or not self.prompt, "it leaves its prompt out of the pooling")
        _require_usual(file, given, {})
        for _, path in self.modules[2:]:
            usual = dict.fromkeys(("module_input_name", "module_output_name"), "sentence_embedding")
            _require_usual(self.folder / path, _read(self.folder / path / "config.json"), usual)
        return mode, len(names) == 2

    def has_sigmoid(self) -> bool:
        """Whether a reranker's score is the sigmoid of its logit."""
        _require(len(self.modules) == 1 and not self.prompt, "it has further modules, or a prompt")
        path = (
            self.library.get("activation_fn")
            or self.config.get("sentence_transformers", {}).get("activation_fn")
            or self.config.get("sbert_ce_default_activation_function")
            or "torch.nn.Sigmoid"
        )
        name = path.rpartition(".")[2]
        _require(path.startswith("torch.") and name in _ACTIVATIONS, f"it ends with {clip(path)}")
        return _ACTIVATIONS[name]


def _class_name(path: str) -> str:
    return path.rpartition(".")[2] if path.startswith(_OWN) else path


def _read(path: Path) -> Any:
    return json.loads(path.read_bytes()) if path.is_file() else {}


def _require(condition: object, otherwise: str) -> None:
    if not condition:
        raise UnsupportedExportError(otherwise)


def _require_usual(file: Path, given: Mapping[str, Any], usual: Mapping[str, Any]) -> None:
    for key, value in given.items():
        _require(value == usual[key] if key in usual else not value, f"{file.name} sets `{key}`")
