"""Our protobuf schemas against their sources, and against the real clients'."""

import subprocess
import sys

import pytest
from google.protobuf import descriptor_pb2
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection_pb2
from tritonclient.grpc import model_config_pb2, service_pb2

from harness import ROOT
from modelport.codecs.grpc_schema import POOL
from modelport.formats.config.schema import ModelConfig

FORMATS, PROTOS = ROOT / "src/modelport/formats/config", ROOT / "src/modelport/codecs/protos"
SERVICES = "inference health reflection kserve torchserve_inference torchserve_management"


def outline(descriptor):
    """Every field and enum value that can be reached from a message."""
    return descriptor.full_name.replace("v1alpha", "v1"), {
        field.name: (
            field.number,
            field.type,
            field.is_repeated,
            field.containing_oneof and field.containing_oneof.name,
            field.enum_type and {value.name: value.number for value in field.enum_type.values},
            field.message_type and outline(field.message_type),
        )
        for field in descriptor.fields
    }


def methods(service):
    return {
        m.name: (
            m.client_streaming,
            m.server_streaming,
            outline(m.input_type),
            outline(m.output_type),
        )
        for m in service.methods
    }


def test_the_config_equals_the_clients():
    assert outline(ModelConfig.DESCRIPTOR) == outline(model_config_pb2.ModelConfig.DESCRIPTOR)


@pytest.mark.parametrize("module", [service_pb2, health_pb2, reflection_pb2])
def test_each_service_equals_the_clients(module):
    (theirs,) = module.DESCRIPTOR.services_by_name.values()
    ours = POOL.FindServiceByName(theirs.full_name.replace("v1alpha", "v1"))
    assert methods(ours) == methods(theirs)


@pytest.mark.parametrize(
    ("compiled", "sources"),
    [
        (FORMATS / "model_config.binpb", ["model_config.proto"]),
        (PROTOS / "services.binpb", [f"{name}.proto" for name in SERVICES.split()]),
    ],
    ids=["config", "services"],
)
def test_the_compiled_file_is_current(tmp_path, compiled, sources):
    fresh = tmp_path / "fresh"
    flags = [f"-I{FORMATS}", f"-I{PROTOS}", "--include_imports", f"--descriptor_set_out={fresh}"]
    subprocess.run([sys.executable, "-m", "grpc_tools.protoc", *flags, *sources], check=True)
    read = descriptor_pb2.FileDescriptorSet.FromString
    assert read(fresh.read_bytes()) == read(compiled.read_bytes())
