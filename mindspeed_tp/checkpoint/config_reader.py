"""Reads a Hugging Face config so that no field goes unnoticed."""

from __future__ import annotations

from typing import Any

from mindspeed_tp import hub
from mindspeed_tp.errors import UnsupportedError

# These describe generation, tooling or initialisation, and not what the model computes.
_INERT = """_attn_implementation_autoset _name_or_path architectures bos_token_id dtype eos_token_id
    gradient_checkpointing initializer_range is_llama_config model_type output_attentions
    output_hidden_states output_past pad_token_id pretraining_tp return_dict sep_token_id
    task_specific_params torch_dtype transformers.js_config transformers_version unk_token_id
    use_cache _num_labels id2label label2id do_sample max_length temperature top_k top_p
    unsloth_fixed unsloth_version"""


class ConfigReader:
    def __init__(self, written: dict[str, Any]) -> None:
        auto_config = hub.optional_import("transformers", "hf").AutoConfig
        try:
            # For the defaults. This finds a built-in class by name, and runs nothing from the hub.
            self._complete = auto_config.for_model(**written).to_dict()
        except Exception as error:  # Its validators raise classes of their own.
            raise ValueError(f"transformers rejects this config.json: {error}") from error
        self._written = written
        self._seen = set(_INERT.split())

    def __getitem__(self, name: str) -> Any:
        self._seen.add(name)
        return self._complete.get(name, self._written.get(name))

    def ignore(self, names: str) -> None:
        self._seen.update(names.split())

    def require(self, name: str, *allowed: Any) -> None:
        if self[name] not in allowed:
            raise refusal(name, self[name], " or ".join(map(repr, allowed)))

    def refuse_unread_fields(self) -> None:
        if unread := sorted(self._written.keys() - self._seen):
            raise UnsupportedError(
                f"config.json has {', '.join(unread)}, which mindspeed-tp does not know for "
                f"{self._written['model_type']}. If that does not change the model, delete it from "
                "a copy of the model's folder."
            )


def refusal(name: str, value: Any, supported: str) -> UnsupportedError:
    return UnsupportedError(f"config.json has {name}={value!r}, but only {supported} is supported.")
