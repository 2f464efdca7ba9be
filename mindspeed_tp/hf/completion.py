"""Completes a config with transformers' defaults, and refuses fields that a conversion ignores."""

from __future__ import annotations

import functools
import inspect
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from mindspeed_tp.errors import UnsupportedError
from mindspeed_tp.hf import hub
from mindspeed_tp.hf.config import Config
from mindspeed_tp.layout.limits import MAX_HEADS, MAX_LAYERS, require_at_most

# transformers reads these only for generation, tooling, initialisation or another loss.
_WITHOUT_EFFECT = """_name_or_path architectures bos_token_id classifier_dropout dtype eos_token_id
    gradient_checkpointing init_std initializer_factor initializer_range model_type
    output_attentions output_hidden_states pad_token_id pretraining_tp problem_type return_dict
    sep_token_id torch_dtype use_cache output_router_logits router_aux_loss_coef"""

_LIMITS = {
    "num_attention_heads": MAX_HEADS,
    "num_key_value_heads": MAX_HEADS,
    "n_head": MAX_HEADS,
    "num_hidden_layers": MAX_LAYERS,
    "n_layer": MAX_LAYERS,
}

# The files of transformers that read the config of every model.
_SHARED_CODE = """cache_utils.py masking_utils.py modeling_utils.py
    models/auto/auto_factory.py models/auto/configuration_auto.py"""
# This field makes transformers read another file instead of config.json.
_REDIRECTION = "configuration_files"
# `config.name`, `getattr(config, "name")` and `"name" in config_dict`
_FIELD_IN_CODE = re.compile(r'\bconfig\.(\w+)|attr\([\w.]*config,\s*"(\w+)"|"(\w+)" in config_dict')


@functools.cache
def _default_config(model_type: str) -> Any:
    transformers = hub.optional_import("transformers", "hf")
    with reporting_rejection(model_type):
        return transformers.AutoConfig.for_model(model_type)  # This runs no remote code.


@functools.cache
def _fields_that_transformers_reads(model_type: str) -> frozenset[str]:
    """Searches transformers' source, which also reads fields that no config class declares."""
    own_folder = Path(inspect.getfile(type(_default_config(model_type)))).parent
    package = own_folder.parents[1]
    shared_code = [file for name in _SHARED_CODE.split() for file in package.glob(name)]
    names = {_REDIRECTION}
    for file in (own_folder / f"modeling_{own_folder.name}.py", *shared_code):
        code = file.read_text(encoding="utf-8")
        names.update("".join(groups) for groups in _FIELD_IN_CODE.findall(code))
    return frozenset(names)


@contextmanager
def reporting_rejection(model_type: str) -> Iterator[None]:
    """Turns any error that transformers raises for a config into a one-line `ValueError`."""
    try:
        yield
    except Exception as error:  # Its validators raise classes of their own.
        reason = " ".join(str(error).split())
        raise ValueError(
            f"transformers rejects this config.json (model_type {model_type}): {reason}"
        ) from error


def load(written: dict[str, Any]) -> Any:
    """Returns the config object that transformers makes of a config.json's content."""
    default = _default_config(written["model_type"])
    known = default.to_dict().keys() | default.attribute_map.keys()
    for name, limit in _LIMITS.items():  # First, since some config classes loop over layers.
        if name in known and isinstance(written.get(name), int):
            require_at_most(limit, written[name], f"config.json's {name}")
    # Only from a file does transformers decode its own spelling of infinite floats.
    with TemporaryDirectory() as folder:
        file = Path(folder, "config.json")
        file.write_text(json.dumps(written))
        with reporting_rejection(written["model_type"]):
            return type(default).from_json_file(file)


def completed(written: dict[str, Any]) -> Config:
    """Returns the config with transformers' defaults, and without the fields that it ignores."""
    model_type, loaded = written["model_type"], load(written)
    defaults = _default_config(model_type).to_dict()
    used = _fields_that_transformers_reads(model_type) | defaults.keys()
    with reporting_rejection(model_type):
        if "rope_parameters" in defaults:
            loaded.standardize_rope_params()  # The model does this too, once all fields are set.
        complete = loaded.to_dict()
    values = {name: value for name, value in complete.items() if name in used}
    nulls = (name for name, value in values.items() if value is None)
    bad_nulls = frozenset(name for name in nulls if defaults.get(name, True) is not None)
    return Config(
        Path("config.json"), values, written, bad_nulls, read_keys=set(_WITHOUT_EFFECT.split())
    )


def refuse_unread_fields(config: Config, model_type: str) -> None:
    """Refuses a field that transformers would obey and that the family's reader did not read."""
    if config.gives("is_causal"):  # transformers takes a null here as False, not as absent.
        config.require("is_causal", True)
    defaults = _default_config(model_type).to_dict()
    unread = [
        f"{name}={value!r}"
        for name, value in config.values.items()
        if name in _fields_that_transformers_reads(model_type) - config.read_keys
        and value not in (None, defaults.get(name))
    ]
    if unread:
        raise UnsupportedError(
            f"config.json has {', '.join(unread)}, which transformers reads for {model_type} and "
            "mindspeed-tp does not support. If the model does not need that, delete it from a "
            "copy of config.json, and pass that file."
        )
