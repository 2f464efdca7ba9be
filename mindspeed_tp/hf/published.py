"""Removes the parts of a published model that are not converted, such as a vision tower."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import Any

from mindspeed_tp.errors import UnsupportedError
from mindspeed_tp.hf.size_keys import ALIASES

# Remote code that is known to build the same model as transformers does.
_KNOWN_CODE = {
    "deepseek_v3": "modeling_deepseek.DeepseekV3ForCausalLM",
    "nemotron_h": "modeling_nemotron_h.NemotronHForCausalLM",
    "phi3": "modeling_phi3.Phi3ForCausalLM",
}
# transformers takes these to have multi-token prediction, unless the config says otherwise.
_WITH_MTP = ("deepseek_v3", "glm4_moe")
# The types whose language model is converted, with the start of their classes' names.
_WITH_VISION = {"gemma3": "Gemma3", "qwen3_5": "Qwen3_5", "qwen3_5_moe": "Qwen3_5Moe"}
# The fields of a multimodal config that also apply to its language model.
_OUTER_FIELDS = "auto_map dtype torch_dtype eos_token_id quantization_config tie_word_embeddings"

_TOWER = re.compile(r"(model\.)?(vision_tower|visual|multi_modal_projector)\.")
_MTP = re.compile(r"((?:model\.)?layers\.(\d+)\.)eh_proj\.weight")


def trimmed_config(written: dict[str, Any]) -> dict[str, Any]:
    """Returns the config without its vision tower, multi-token prediction and remote code."""
    config = dict(written)
    if _has_vision(written):
        config = written["text_config"] | {
            name: written[name] for name in _OUTER_FIELDS.split() if name in written
        }
        outer = written["model_type"]
        config["model_type"] = f"{outer}_text"
        config["architectures"] = [f"{_WITH_VISION[outer]}ForCausalLM"]
        if outer == "gemma3":  # Only the text model's own class applies the cap.
            config["final_logit_softcapping"] = None
    if quantisation := config.get("quantization_config"):
        method = quantisation.get("quant_method") if isinstance(quantisation, dict) else None
        raise quantised(f"config.json has a quantization_config{f', for {method}' * bool(method)}")
    kind = str(config.get("model_type"))
    if kind in ALIASES:
        kind = config["model_type"] = ALIASES[kind]
    if config.get("auto_map") == {} or _remote_class(config) == _KNOWN_CODE.get(kind):
        del config["auto_map"]
    if kind in _WITH_MTP:
        config.pop("num_mtp_layers", None)
        config["num_nextn_predict_layers"] = 0
    return config


def quantised(evidence: str) -> UnsupportedError:
    return UnsupportedError(
        f"The model is quantised: {evidence}. Only plain floating-point weights are converted. "
        "Take its bf16 release, or dequantise it with transformers and save it without that field."
    )


def kept_tensors(
    names: Collection[str], written: dict[str, Any]
) -> tuple[dict[str, str], list[str]]:
    """Maps each language model tensor to its stored name, and describes the parts left out."""
    if not _has_vision(written):
        return {name: name for name in names}, []
    kept = {_as_text_model(name): name for name in names if not _TOWER.match(name)}
    return kept, ["the vision tower"]


def mtp_prefixes(names: Collection[str], layers: int) -> tuple[str, ...]:
    """Returns how the names of multi-token prediction start, in a model of that many layers."""
    beyond = (found[1] for n in names if (found := _MTP.fullmatch(n)) and int(found[2]) >= layers)
    return ("mtp.",) if any(name.startswith("mtp.") for name in names) else tuple(beyond)


def _remote_class(config: dict[str, Any]) -> str:
    """Returns the causal LM class in `auto_map`, without any `repository--` before it."""
    code = config.get("auto_map")
    return str(isinstance(code, dict) and code.get("AutoModelForCausalLM")).rpartition("--")[2]


def _has_vision(written: dict[str, Any]) -> bool:
    name = _WITH_VISION.get(str(written.get("model_type")))
    classes = written.get("architectures") in (None, [f"{name}ForConditionalGeneration"])
    return bool(name) and classes and isinstance(written.get("text_config"), dict)


def _as_text_model(name: str) -> str:
    """Removes `language_model.`, which published files put first and transformers 5 second."""
    return name.removeprefix("language_model.").replace("model.language_model.", "model.")
