"""Reads a Hugging Face config as transformers does, so that no field it heeds goes unnoticed."""

from __future__ import annotations

import copy
import functools
import inspect
import re
import sys
from pathlib import Path
from typing import Any

from mindspeed_tp.errors import UnsupportedError
from mindspeed_tp.hf import hub
from mindspeed_tp.layout.limits import MAX_HEADS, MAX_LAYERS, MAX_WIDTH, require_at_most

# transformers reads these, but for generation, tooling, initialisation or another task's head.
_INERT = """_name_or_path architectures bos_token_id classifier_dropout dtype eos_token_id
    gradient_checkpointing init_std initializer_factor initializer_range model_type
    output_attentions output_hidden_states pad_token_id pretraining_tp problem_type return_dict
    sep_token_id torch_dtype use_cache"""

_LIMITS = {
    "num_attention_heads": MAX_HEADS,
    "num_key_value_heads": MAX_HEADS,
    "n_head": MAX_HEADS,
    "num_hidden_layers": MAX_LAYERS,
    "n_layer": MAX_LAYERS,
}

# Where transformers loads and runs every model, beside the model's own file.
_SHARED_CODE = """cache_utils.py masking_utils.py modeling_utils.py
    models/auto/auto_factory.py models/auto/configuration_auto.py"""
# It makes transformers read another file in place of this config.
_REDIRECTION = "configuration_files"
# `config.name`, `getattr(config, "name")` and `"name" in config_dict`
_FIELD_IN_CODE = re.compile(r'\bconfig\.(\w+)|attr\([\w.]*config,\s*"(\w+)"|"(\w+)" in config_dict')


@functools.cache
def fields_that_transformers_reads(model_type: str) -> frozenset[str]:
    """From its source, since it also reads fields that no config class declares."""
    package = Path(inspect.getfile(hub.optional_import("transformers", "hf"))).parent
    own_code = package / f"models/{model_type}/modeling_{model_type}.py"
    shared_code = [file for name in _SHARED_CODE.split() for file in package.glob(name)]
    names = {_REDIRECTION}
    for file in (own_code, *shared_code):
        code = file.read_text(encoding="utf-8")
        names.update("".join(groups) for groups in _FIELD_IN_CODE.findall(code))
    return frozenset(names)


class ConfigReader:
    def __init__(self, written: dict[str, Any]) -> None:
        #: Also has what transformers ignores.
        self.written = written
        self._model_type = written["model_type"]
        # This finds a built-in class by name, and runs nothing from the hub.
        default = hub.optional_import("transformers", "hf").AutoConfig.for_model(self._model_type)
        self._defaults = default.to_dict()
        self._read_by_transformers = fields_that_transformers_reads(self._model_type)
        heeded = self._read_by_transformers | self._defaults.keys()
        for name, limit in _LIMITS.items():  # First, since some config classes loop over layers.
            if name in heeded and isinstance(written.get(name), int):
                require_at_most(limit, written[name], f"config.json's {name}")
        try:
            complete = type(default)(**copy.deepcopy(written)).to_dict()
        except Exception as error:  # Its validators raise classes of their own.
            reason = " ".join(str(error).split())
            raise ValueError(f"transformers rejects this config.json: {reason}") from error
        self._fields = {name: value for name, value in complete.items() if name in heeded}
        self._seen = set(_INERT.split())

    def __contains__(self, name: str) -> bool:
        """Whether the field has a value, or a null that transformers would trip over."""
        null_by_default = name in self._defaults and self._defaults[name] is None
        return name in self._fields and not (self[name] is None and null_by_default)

    def __getitem__(self, name: str) -> Any:
        """None for a field that is absent, or that transformers ignores."""
        self._seen.add(name)
        return self._fields.get(name)

    def size(self, name: str) -> int:
        value = self[name]
        if type(value) is not int or value < 1:
            raise refusal(name, value, "a whole number from 1 up")
        require_at_most(MAX_WIDTH, value, f"config.json's {name}")
        return value

    def fraction(self, name: str) -> float:
        value = self[name]
        if type(value) not in (int, float) or not 0 <= value <= 1:
            raise refusal(name, value, "a number from 0 to 1")
        return value

    def ignore(self, names: str) -> None:
        self._seen.update(names.split())

    def require(self, name: str, *allowed: object) -> None:
        if self[name] not in allowed:
            raise refusal(name, self[name], " or ".join(map(repr, allowed)))

    def refuse_unread_fields(self) -> None:
        if "is_causal" in self:  # The masks take a null here for False, not for absent.
            self.require("is_causal", True)
        unread = [
            f"{name}={value!r}"
            for name, value in self._fields.items()
            if name in self._read_by_transformers - self._seen
            and value not in (None, self._defaults.get(name))
        ]
        if unread:
            raise UnsupportedError(
                f"config.json has {', '.join(unread)}, which transformers reads for "
                f"{self._model_type} and mindspeed-tp does not support. If the model does not "
                "need that, delete it from a copy of config.json, and name that file."
            )


def positive_number(name: str, value: Any) -> float:
    if type(value) not in (int, float) or not 0 < value <= sys.float_info.max:
        raise refusal(name, value, "a number above 0")
    return value


def refusal(name: str, value: object, supported: str) -> UnsupportedError:
    return UnsupportedError(f"config.json has {name}={value!r}, but only {supported} is supported.")
