"""The small real models that several tests use, from the Hugging Face Hub."""

import json

import pytest
from huggingface_hub import snapshot_download

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MINI = "sentence-transformers/all-MiniLM-L6-v2"
RANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
WHISPER = "openai/whisper-tiny"


def download(name, patterns=("*.json", "*.txt", "model.safetensors")):
    try:
        return snapshot_download(name, allow_patterns=list(patterns))
    except OSError as error:
        pytest.skip(f"{name} cannot be had: {error}")


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
