"""A config as transformers sees it: with its defaults, and with no field that it heeds unread."""

from __future__ import annotations

import copy
import functools
import inspect
import re
from pathlib import Path
from typing import Any

from mindspeed_tp.errors import UnsupportedError
from mindspeed_tp.hf import hub
from mindspeed_tp.hf.config import Config
from mindspeed_tp.layout.limits import MAX_HEADS, MAX_LAYERS, require_at_most

# transformers reads these, but for generation, tooling, initialisation or another loss.
_INERT = """_name_or_path architectures bos_token_id classifier_dropout dtype eos_token_id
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

# Where transformers loads and runs every model, beside the model's own file.
_SHARED_CODE = """cache_utils.py masking_utils.py modeling_utils.py
    models/auto/auto_factory.py models/auto/configuration_auto.py"""
# It makes transformers read another file in place of this config.
_REDIRECTION = "configuration_files"
# `config.name`, `getattr(config, "name")` and `"name" in config_dict`
_FIELD_IN_CODE = re.compile(r'\bconfig\.(\w+)|attr\([\w.]*config,\s*"(\w+)"|"(\w+)" in config_dict')


@functools.cache
def _default_of(model_type: str) -> Any:
    # This finds a built-in class by name, and runs nothing from the hub.
    return hub.optional_import("transformers", "hf").AutoConfig.for_model(model_type)


@functools.cache
def _fields_that_transformers_reads(model_type: str) -> frozenset[str]:
    """From its source, since it also reads fields that no config class declares."""
    own_folder = Path(inspect.getfile(type(_default_of(model_type)))).parent
    package = own_folder.parents[1]
    shared_code = [file for name in _SHARED_CODE.split() for file in package.glob(name)]
    names = {_REDIRECTION}
    for file in (own_folder / f"modeling_{own_folder.name}.py", *shared_code):
        code = file.read_text(encoding="utf-8")
        names.update("".join(groups) for groups in _FIELD_IN_CODE.findall(code))
    return frozenset(names)


def completed(written: dict[str, Any]) -> Config:
    """Without the fields that transformers ignores."""
    default = _default_of(written["model_type"])
    defaults = default.to_dict()
    heeded = _fields_that_transformers_reads(written["model_type"]) | defaults.keys()
    for name, limit in _LIMITS.items():  # First, since some config classes loop over layers.
        if name in heeded and isinstance(written.get(name), int):
            require_at_most(limit, written[name], f"config.json's {name}")
    try:
        made = type(default)(**copy.deepcopy(written))
        if "rope_parameters" in defaults:
            made.standardize_rope_params()  # As the model does, when all fields are set.
        complete = made.to_dict()
    except Exception as error:  # Its validators raise classes of their own.
        reason = " ".join(str(error).split())
        raise ValueError(f"transformers rejects this config.json: {reason}") from error
    values = {name: value for name, value in complete.items() if name in heeded}
    nulls = (name for name, value in values.items() if value is None)
    bad_nulls = frozenset(name for name in nulls if defaults.get(name, True) is not None)
    return Config(Path("config.json"), values, written, bad_nulls, seen=set(_INERT.split()))


def refuse_unread_fields(config: Config, model_type: str) -> None:
    if config.gives("is_causal"):  # The masks take a null here for False, not for absent.
        config.require("is_causal", True)
    defaults = _default_of(model_type).to_dict()
    unread = [
        f"{name}={value!r}"
        for name, value in config.values.items()
        if name in _fields_that_transformers_reads(model_type) - config.seen
        and value not in (None, defaults.get(name))
    ]
    if unread:
        raise UnsupportedError(
            f"config.json has {', '.join(unread)}, which transformers reads for {model_type} and "
            "mindspeed-tp does not support. If the model does not need that, delete it from a "
            "copy of config.json, and name that file."
        )
