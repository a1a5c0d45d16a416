"""The config that a model's `auto_complete_config` adds to."""

import json
from collections.abc import Mapping
from typing import Any

from backends.triton_folders.config import Config

_TENSOR_KEYS = ("name", "data_type", "dims")


class ModelConfig:
    """Takes what config.pbtxt has left out, and raises `ValueError` for what contradicts it."""

    def __init__(self, model_config: str) -> None:
        self._config: Config = json.loads(model_config)

    def as_dict(self) -> Config:
        return self._config

    def set_max_batch_size(self, max_batch_size: int) -> None:
        if max_batch_size < self._config["max_batch_size"]:
            raise _conflict("max_batch_size", self._config["max_batch_size"], max_batch_size)
        self._config["max_batch_size"] = max_batch_size

    def set_dynamic_batching(self) -> None:
        self._config.setdefault("dynamic_batching", {})

    def set_model_transaction_policy(self, transaction_policy_dict: Mapping[str, bool]) -> None:
        policy = self._config.setdefault("model_transaction_policy", {})
        for key, value in transaction_policy_dict.items():
            if key != "decoupled":
                raise ValueError(f'a transaction policy has only "decoupled", not "{key}"')
            if policy.setdefault(key, value) != value:
                raise _conflict("decoupled", policy[key], value)

    def add_input(self, input: Mapping[str, Any]) -> None:
        self._add("input", input, (*_TENSOR_KEYS, "optional"))

    def add_output(self, output: Mapping[str, Any]) -> None:
        self._add("output", output, _TENSOR_KEYS)

    def _add(self, kind: str, tensor: Mapping[str, Any], allowed: tuple[str, ...]) -> None:
        if not set(_TENSOR_KEYS) <= set(tensor) <= set(allowed):
            raise ValueError(f"add_{kind} takes a dict of {', '.join(allowed)}; it got {', '.join(tensor)}")
        tensor = {**tensor, "dims": [*tensor["dims"]]}
        declared = next((entry for entry in self._config[kind] if entry["name"] == tensor["name"]), None)
        if declared is None:
            self._config[kind].append(tensor)
            return
        for key, value in tensor.items():
            if declared.get(key, value) not in (value, "TYPE_INVALID", []):
                raise _conflict(f'the {key} of the {kind} "{tensor["name"]}"', declared[key], value)
        declared.update(tensor)


def _conflict(thing: str, declared: object, given: object) -> ValueError:
    return ValueError(
        f"{thing} is {declared} in config.pbtxt, but {given} in auto_complete_config; change one of them"
    )
