"""Our ModelConfig against its source, and against the real client's."""

import subprocess
import sys

from google.protobuf import descriptor_pb2
from tritonclient.grpc import model_config_pb2

from harness import ROOT
from modelport.formats.schema import ModelConfig


def outline(descriptor):
    """Every field and enum value that can be reached from a message."""
    return {
        field.name: (
            field.number,
            field.type,
            field.is_repeated,
            field.containing_oneof and field.containing_oneof.name,
            field.enum_type and {value.name: value.number for value in field.enum_type.values},
            field.message_type and (field.message_type.full_name, outline(field.message_type)),
        )
        for field in descriptor.fields
    }


def test_it_equals_the_clients_schema():
    assert outline(ModelConfig.DESCRIPTOR) == outline(model_config_pb2.ModelConfig.DESCRIPTOR)


def test_the_compiled_file_is_current(tmp_path):
    formats, fresh = ROOT / "src/modelport/formats", tmp_path / "fresh"
    command = [
        "-m",
        "grpc_tools.protoc",
        f"-I{formats}",
        f"--descriptor_set_out={fresh}",
        "model_config.proto",
    ]
    subprocess.run([sys.executable, *command], check=True)
    read = descriptor_pb2.FileDescriptorSet.FromString
    assert read(fresh.read_bytes()) == read((formats / "model_config.binpb").read_bytes())
