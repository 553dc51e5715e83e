"""The job's folders and settings, under the public names of sagemaker-training 5.1's module."""

from __future__ import annotations

import logging
import os
import shutil
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from modelport.training import inputs, toolkit

logger = logging.getLogger("sagemaker-training-toolkit")

SAGEMAKER_BASE_PATH = "/opt/ml"
BASE_PATH_ENV = "SAGEMAKER_BASE_DIR"
HYPERPARAMETERS_FILE = "hyperparameters.json"
RESOURCE_CONFIG_FILE = "resourceconfig.json"
INPUT_DATA_CONFIG_FILE = "inputdataconfig.json"

base_dir = os.environ.get(BASE_PATH_ENV, SAGEMAKER_BASE_PATH)
code_dir = os.environ.get("SM_SOURCE_DIR") or f"{base_dir}/code"
model_dir = f"{base_dir}/model"
input_dir = f"{base_dir}/input"
input_config_dir = f"{input_dir}/config"
output_dir = f"{base_dir}/output"
output_data_dir = f"{output_dir}/data"
output_intermediate_dir = f"{output_dir}/intermediate"
hyperparameters_file_dir = f"{input_config_dir}/{HYPERPARAMETERS_FILE}"
input_data_config_file_dir = f"{input_config_dir}/{INPUT_DATA_CONFIG_FILE}"
resource_config_file_dir = f"{input_config_dir}/{RESOURCE_CONFIG_FILE}"


def read_hyperparameters() -> dict[str, Any]:
    encoded = inputs.read(Path(hyperparameters_file_dir))
    return {name: inputs.decoded(value) for name, value in encoded.items()}


def read_resource_config() -> dict[str, Any]:
    return inputs.read(Path(resource_config_file_dir))


def read_input_data_config() -> dict[str, Any]:
    return inputs.read(Path(input_data_config_file_dir))


def channel_path(channel: str) -> str:
    return f"{input_dir}/data/{channel}"


def num_cpus() -> int:
    return inputs.count_devices().num_cpus


def num_gpus() -> int:
    return inputs.count_devices().num_gpus


def num_neurons(instance_type: str) -> int:
    return inputs.count_devices().num_neurons


def validate_smddprun() -> bool:
    return bool(shutil.which("smddprun"))


def validate_smddpmprun() -> bool:
    return bool(shutil.which("smddpmprun"))


def write_env_vars(env_vars: Mapping[str, str] | None = None) -> None:
    os.environ.update(env_vars or {}, PYTHONPATH=os.pathsep.join(sys.path))


class Environment(Mapping[str, Any]):
    """The keys of the toolkit's SM_TRAINING_ENV, as attributes and as a mapping.

    An argument takes the place of the job's file of that name.
    """

    def __init__(
        self,
        resource_config: dict[str, Any] | None = None,
        input_data_config: dict[str, Any] | None = None,
        hyperparameters: dict[str, Any] | None = None,
    ) -> None:
        job_inputs = inputs.Inputs(Path(base_dir), resource_config)
        job_inputs.channels = input_data_config or job_inputs.channels
        self._hyperparameters = hyperparameters or read_hyperparameters()
        self._facts = toolkit.describe(job_inputs, self._hyperparameters)
        vars(self).update(self._facts)

    def __getitem__(self, name: str) -> Any:
        return self._facts[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._facts)

    def __len__(self) -> int:
        return len(self._facts)

    def __str__(self) -> str:
        return str(self._facts)

    def properties(self) -> list[str]:
        return sorted(self)

    def to_cmd_args(self) -> list[str]:
        return toolkit.arguments_of(self["hyperparameters"])

    def to_env_vars(self) -> dict[str, str]:
        return toolkit.variables_of(self._facts)

    def sagemaker_s3_output(self) -> Any:
        return self._hyperparameters.get("sagemaker_s3_output")

    def get_current_instance_group(self) -> Any:
        return self["current_instance_group"]

    def get_current_instance_group_hosts(self) -> Any:
        return self["current_instance_group_hosts"]

    def get_distribution_hosts(self) -> Any:
        return self["distribution_hosts"]

    def get_distribution_instance_groups_from_resource_config(self) -> list[str]:
        return [self["current_instance_group"]] if toolkit.switch_of(self._hyperparameters) else []

    def get_instance_groups(self) -> Any:
        return self["instance_groups"]

    def get_instance_groups_dict(self) -> Any:
        return self["instance_groups_dict"]

    def get_master_hostname(self) -> Any:
        return self["master_hostname"]
