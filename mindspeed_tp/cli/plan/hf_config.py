"""What `plan` makes of a Hugging Face config: it counts, guesses or refuses."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from mindspeed_tp.cli.plan import other_families
from mindspeed_tp.errors import UnsupportedError
from mindspeed_tp.hf import hub, sizes
from mindspeed_tp.hf.config import Config
from mindspeed_tp.hf.sizes.dense import UNKNOWN, SizeKeys
from mindspeed_tp.hf.sizes.experts import EXPERT_FAMILIES
from mindspeed_tp.hf.sizes.model import ModelSizes

# Multimodal types whose causal LM in `transformers` includes the image or audio parts.
_BUILT_WITH_TOWERS = ("fuyu", "gemma3", "got_ocr2", "moss_transcribe_diarize")


def from_config(source: str, text_only: bool) -> ModelSizes:
    file = hub.config_file(source)
    config = Config(file, hub.read_json(file))
    model_type = _model_type(config)
    other_families.refuse_by_type(config, model_type)
    if model_type in _BUILT_WITH_TOWERS and not text_only and not _has_small_tower(config):
        raise UnsupportedError(
            f"{file} describes a model with image or audio parts (model_type {model_type}), which "
            "plan cannot count. Add --text-only to plan its language model alone."
        )
    if model_type not in sizes.KEYS and isinstance(config.values.get("text_config"), dict):
        return _of_multimodal_model(config)
    return _of_language_model(config)


def _model_type(config: Config) -> str:
    """In the one spelling that the tables use; empty if there is none."""
    return str(config.values.get("model_type") or "").strip().lower()


def _has_small_tower(config: Config) -> bool:
    """Whether the language model is within 2% of the whole, as in Gemma 3 27B."""
    parts = [config.values.get(key) for key in ("text_config", "vision_config")]
    if _model_type(config) != "gemma3" or not all(isinstance(part, dict) for part in parts):
        return False
    text = _of_multimodal_model(config)
    vision = Config(config.file, config.values["vision_config"])  # SigLIP, with its defaults
    hidden = vision.size("hidden_size", default=768)
    layer = hidden * (4 * hidden + 2 * vision.size("intermediate_size", default=3072))
    # The embeddings, the pooling head and the projector come to less than two more layers.
    tower = (vision.size("num_hidden_layers", default=12) + 2) * layer
    return tower < 0.02 * text.split_parameters()


def _of_multimodal_model(outer: Config) -> ModelSizes:
    shared = {key: outer.values[key] for key in (sizes.TIED, "vocab_size") if outer.gives(key)}
    model = _of_language_model(Config(outer.file, shared | outer.values["text_config"]))
    assumed = []
    parts = [key for key in outer.values if key.endswith("_config") and outer.gives(key)]
    if left_out := [key for key in parts if key not in ("text_config", "quantization_config")]:
        assumed.append(f"Only the language model is wanted, without {', '.join(left_out)}.")
    if "vocab_size" in shared.keys() - outer.values["text_config"].keys():
        assumed.append("The outer config's vocab_size is that of the language model.")
    if outer.gives(sizes.TIED) and outer.switch(sizes.TIED) != model.tied:
        assumed.append(f"text_config is right about {sizes.TIED}, though the outer config differs.")
    return replace(model, assumed=(*assumed, *model.assumed))


def _of_language_model(config: Config) -> ModelSizes:
    model_type = _model_type(config)
    other_families.refuse_by_type(config, model_type)
    other_families.refuse_by_keys(config, model_type in sizes.KEYS, model_type in EXPERT_FAMILIES)
    if model_type not in sizes.KEYS:
        return _guess(config, model_type)
    model = sizes.read(config, sizes.KEYS[model_type])
    if config["auto_map"]:
        same_code = (
            f"The code that auto_map names builds the same model as {model_type}'s usual code."
        )
        return model.assuming(same_code)
    return model


def _guess(config: Config, model_type: str) -> ModelSizes:
    family = sizes.KEYS["gpt2"] if not model_type and config.gives("n_embd") else UNKNOWN
    model = sizes.read(config, family)
    if config.switch("multi_query"):
        model = replace(model, shape=replace(model.shape, groups=1))
    return replace(model, assumed=tuple(_assumptions(config, model_type, family, model)))


def _assumptions(
    config: Config, model_type: str, family: SizeKeys, model: ModelSizes
) -> Iterator[str]:
    unknown = (
        f"plan does not know model_type {model_type}" if model_type else "it has no model_type"
    )
    mlp = "a gated MLP of three matrices" if family.gated else "an MLP of two matrices"
    yield f"Every layer is ordinary attention and {mlp}: {unknown}."
    if family.positions:
        yield "Position embeddings are learned, as in GPT-2."
    else:
        yield "There are no other matrices, such as learned position embeddings."
    if not config.gives(*family.groups) and model.shape.groups == model.shape.heads:
        yield "Each head has its own K and V."
    if not config.gives(*family.head_size):
        yield f"The head size is {model.shape.head_size}, the hidden size over the heads."
    if not config.gives(sizes.TIED):
        yield f"The output layer is {'tied' if model.tied else 'not tied'} to the embedding."
