"""Find a model's `preprocessor_config.json`, to publish it as a parameter of the model's config."""

import json
import logging

from modelport.core.errors import SetupError
from modelport.core.spec import PREPROCESSOR_PARAMETER
from modelport.formats import documents
from modelport.formats.artifact import Artifact
from modelport.formats.config.schema import Message

log = logging.getLogger(__name__)

_FILE = "preprocessor_config.json"


def publish(artifact: Artifact, config: Message) -> None:
    """A broken file does not stop the model, whose clients may prepare their own images."""
    beside = artifact.path.parent
    # Hugging Face keeps ONNX files in a folder of that name, below the model's other files.
    above = artifact.folder or (beside.parent if beside.name == "onnx" else beside)
    path = next((f / _FILE for f in (beside, above) if (f / _FILE).is_file()), None)
    if path is None:
        return
    try:
        settings = documents.parse_json(documents.text_of(path), path)
    except SetupError as error:
        log.warning("Model `%s`: %s", artifact.name, error)
    else:
        config.parameters[PREPROCESSOR_PARAMETER].string_value = json.dumps(settings)
