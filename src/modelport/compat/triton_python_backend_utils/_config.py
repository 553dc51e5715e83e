"""Read a model's config, and complete it in `auto_complete_config`."""

from __future__ import annotations

import json
from typing import Any

Config = dict[str, Any]

_UNSET: tuple[object, ...] = (None, "TYPE_INVALID", [])


def get_input_config_by_name(model_config: Config, name: str) -> Config | None:
    return next((item for item in model_config.get("input", ()) if item["name"] == name), None)


def get_output_config_by_name(model_config: Config, name: str) -> Config | None:
    return next((item for item in model_config.get("output", ()) if item["name"] == name), None)


def using_decoupled_model_transaction_policy(model_config: Config) -> bool:
    return bool(model_config.get("model_transaction_policy", {}).get("decoupled"))


class ModelConfig:
    """The config in `auto_complete_config`. A model may add to it, but not contradict it."""

    def __init__(self, model_config: str) -> None:
        self._model_config: Config = json.loads(model_config)

    def __str__(self) -> str:
        return json.dumps(self._model_config)

    def as_dict(self) -> Config:
        return self._model_config

    def set_max_batch_size(self, max_batch_size: int) -> None:
        configured = self._model_config["max_batch_size"]
        if max_batch_size < configured:
            raise ValueError(
                f"the config has max_batch_size {configured}; the model allows {max_batch_size}"
            )
        self._model_config["max_batch_size"] = max_batch_size

    def set_dynamic_batching(self) -> None:
        for scheduler in ("sequence_batching", "ensemble_scheduling"):
            if scheduler in self._model_config:
                raise ValueError(f"the config has {scheduler}; the model asks for dynamic_batching")
        self._model_config.setdefault("dynamic_batching", {})

    def set_model_transaction_policy(self, transaction_policy_dict: Config) -> None:
        if set(transaction_policy_dict) - {"decoupled"}:
            raise ValueError("a transaction policy can hold only `decoupled`")
        policy = self._model_config.setdefault("model_transaction_policy", {})
        _merge(policy, transaction_policy_dict, "the transaction policy")

    def add_input(self, input: Config) -> None:
        self._add("input", input, {"optional"})

    def add_output(self, output: Config) -> None:
        self._add("output", output, set())

    def _add(self, side: str, tensor: Config, extra_keys: set[str]) -> None:
        required = {"name", "data_type", "dims"}
        if not required <= set(tensor) <= required | extra_keys:
            also = f", and may have {sorted(extra_keys)}" if extra_keys else ""
            raise ValueError(
                f"an {side} has the keys {sorted(tensor)}; it needs {sorted(required)}{also}"
            )
        tensor = {**tensor, "dims": list(tensor["dims"])}
        for existing in self._model_config[side]:
            if existing["name"] == tensor["name"]:
                _merge(existing, tensor, f"{side} `{tensor['name']}`")
                return
        self._model_config[side].append(tensor)


def _merge(configured: Config, declared: Config, what: str) -> None:
    for key, value in declared.items():
        if configured.get(key) not in (*_UNSET, value):
            raise ValueError(
                f"{what} has {key} {configured[key]} in the config, and {value} in the model"
            )
    configured.update(declared)
