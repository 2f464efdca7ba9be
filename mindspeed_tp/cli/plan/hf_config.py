"""Gets the sizes for `plan` from a Hugging Face config, in one of three ways.

- A type in `hf.size_keys.KEYS` is read as the conversions read it. transformers is imported only if
  the config leaves out a size.
- Any other causal language model of transformers is built on the meta device and measured.
- A type that transformers does not know is taken for a Llama, and the assumptions are listed.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace

from mindspeed_tp.errors import UnsupportedError
from mindspeed_tp.hf import completion, hub, size_keys
from mindspeed_tp.hf.config import Config, MissingKeyError
from mindspeed_tp.hf.size_keys import SizeKeys
from mindspeed_tp.hf.sizes import TIED, ModelSizes

# Causal LM types of transformers that have image or audio parts, and so need --text-only.
_BUILT_WITH_TOWERS = ("fuyu", "gemma3", "got_ocr2", "moshi", "moss_transcribe_diarize")

# For an unknown type: a Llama, under the names that remote code often uses.
_GUESSED_KEYS = SizeKeys(
    hidden=("hidden_size", "n_embd", "n_embed", "d_model"),
    layers=("num_hidden_layers", "n_layer", "num_layers", "n_layers"),
    heads=("num_attention_heads", "n_head", "n_heads"),
    groups=("num_key_value_heads", "num_kv_heads", "n_head_kv", "multi_query_group_num"),
    head_size=("head_dim", "kv_channels"),
    ffn=("intermediate_size", "ffn_hidden_size", "n_inner", "ffn_dim"),
    vocabulary=("vocab_size", "padded_vocab_size"),
    optional=("num_key_value_heads", "head_dim"),
)

# Each of these tables maps a feature that plan cannot count to a pattern of the keys that show it.
_REFUSED_ALWAYS = {
    "layers that differ in size": r"per_layer_config",
    "cross-attention": r"add_cross_attention",
}
_REFUSED_IF_DENSE = {
    "experts": r"num_experts|num_local_experts|n_routed_experts",
    "latent attention": r"kv_lora_rank",
}
# Remote code names its keys freely, so these patterns are wide.
_REFUSED_IF_UNKNOWN = {
    "experts": r".*expert.*|(.*_)?moe(_.*)?",
    "recurrent, convolutional or linear-attention layers": r"(mamba|ssm|conv|linear|hybrid)_.*",
    "layers that differ in size, or share K/V": r"block_configs|num_kv_shared_layers",
    "an encoder and a decoder": r"is_encoder_decoder",
    "gated attention": r"(.*_)?att(ention|n)_(output_)?gate",
}
_ORDINARY_LAYERS = ("attention", "full_attention", "sliding_attention", "chunked_attention")


def from_config(source: str, text_only: bool) -> ModelSizes:
    """Returns the sizes of the language model in `source`: a hub name, folder or config file."""
    file = hub.config_file(source)
    config = Config(file, hub.read_json(file))
    model_type = _model_type(config)
    if model_type in _BUILT_WITH_TOWERS and not text_only and not _has_small_tower(config):
        raise UnsupportedError(
            f"{file} describes a model with image or audio parts (model_type {model_type}), which "
            "plan cannot count. Add --text-only to plan its language model alone."
        )
    if model_type not in size_keys.KEYS and isinstance(config["text_config"], dict):
        return _read_multimodal(config)
    return _read_language_model(config, config)


def _model_type(config: Config) -> str:
    """Returns the type as transformers spells it, or "" if the config has none."""
    model_type = str(config["model_type"] or "").strip().lower()
    return size_keys.ALIASES.get(model_type, model_type)


def _has_small_tower(config: Config) -> bool:
    """Returns whether this is a Gemma 3 whose vision tower is under 2% of it, as in the 27B."""
    parts = [config["text_config"], config["vision_config"]]
    if _model_type(config) != "gemma3" or not all(isinstance(part, dict) for part in parts):
        return False
    vision, names = config.table("vision_config"), ("hidden_size", "intermediate_size")
    if not all(map(vision.gives, (*names, "num_hidden_layers"))):
        return False
    hidden, ffn = map(vision.size, names)
    # The embeddings, the pooling head and the projector come to less than two more layers.
    tower = (vision.size("num_hidden_layers") + 2) * hidden * (4 * hidden + 2 * ffn)
    return tower < 0.02 * _read_multimodal(config).split_parameters()


def _read_multimodal(outer: Config) -> ModelSizes:
    shared = {key: outer[key] for key in (TIED, "vocab_size") if outer.gives(key)}
    model = _read_language_model(Config(outer.file, shared | outer["text_config"]), outer)
    assumed = []
    parts = [key for key in outer.values if key.endswith("_config") and outer.gives(key)]
    if left_out := [key for key in parts if key not in ("text_config", "quantization_config")]:
        assumed.append(f"Only the language model is planned, without {', '.join(left_out)}.")
    if "vocab_size" in shared.keys() - outer["text_config"].keys():
        assumed.append("The outer config's vocab_size is that of the language model.")
    if outer.gives(TIED) and outer.switch(TIED) != model.tied:
        assumed.append(f"text_config is right about {TIED}, though the outer config differs.")
    return replace(model, assumed=(*assumed, *model.assumed))


def _read_language_model(config: Config, outer: Config) -> ModelSizes:
    """Reads `config`, which is the `text_config` of `outer`, or else `outer` itself."""
    model_type = _model_type(config)
    _refuse_keys(config, _REFUSED_ALWAYS)
    if model_type in size_keys.KEYS:
        model = _read_stated_sizes(config, model_type)
    elif measured := _measure(config) or _measure(outer):  # Mllama builds only from the outer.
        model = measured
    else:
        return _guess(config, model_type)
    if config["auto_map"]:
        return model.assuming(
            f"The code that auto_map names builds the same model as {model_type}'s usual code."
        )
    return model


def _read_stated_sizes(config: Config, model_type: str) -> ModelSizes:
    keys = size_keys.KEYS[model_type]
    if not keys.read_experts:
        _refuse_keys(config, _REFUSED_IF_DENSE)
    try:
        return size_keys.read(config, keys)
    except MissingKeyError as error:
        need = f"{config.file} leaves out {error.keys[0]}, and finding its default"
    hub.optional_import("transformers", "hf", need)
    filled = completion.load(config.values | {"model_type": model_type}).to_dict()
    return size_keys.read(config.with_defaults(filled), keys)


def _measure(config: Config) -> ModelSizes | None:
    """Returns the sizes of the model that transformers builds, or None if it has no such type."""
    if not (model_type := _model_type(config)):
        return None
    hub.optional_import("transformers", "hf", f"Planning model_type {model_type}")
    from mindspeed_tp.cli.plan import meta_model

    if model_type == "mpt":  # Its remote code obeys these keys, and transformers does not.
        config.require("expansion_ratio", 4, None)
        if config.gives("attn_config"):
            config.table("attn_config").require("attn_type", "multihead_attention", None)
    return meta_model.measure(Config(config.file, config.values | {"model_type": model_type}))


def _guess(config: Config, model_type: str) -> ModelSizes:
    _refuse_keys(config, _REFUSED_IF_DENSE)
    _refuse_keys(config, _REFUSED_IF_UNKNOWN)
    for kind in config["layer_types"] if isinstance(config["layer_types"], list) else ():
        if kind not in _ORDINARY_LAYERS:
            raise config.refusal(f"{kind} among its layer_types")
    if not model_type and config.gives("n_embd"):
        keys = size_keys.KEYS["gpt2"]
        if not config.gives(*keys.positions):
            keys = replace(keys, positions=())
        model = size_keys.read(config, keys)
    else:
        keys = _GUESSED_KEYS
        model = size_keys.read(config.with_defaults({TIED: False}), keys)
    if config.switch("multi_query"):
        model = model.changed(num_query_groups=1)
    return model.assuming(*_assumptions(config, model_type, keys, model))


def _assumptions(
    config: Config, model_type: str, keys: SizeKeys, model: ModelSizes
) -> Iterator[str]:
    unknown = (
        f"plan does not know model_type {model_type}" if model_type else "it has no model_type"
    )
    mlp = "a gated MLP of three matrices" if keys.gated else "an MLP of two matrices"
    yield f"Every layer is ordinary attention and {mlp}: {unknown}."
    if keys.positions:
        yield "Position embeddings are learned, as in GPT-2."
    else:
        yield "There are no other matrices, such as learned position embeddings."
    if not config.gives(*keys.groups) and model.shape.groups == model.shape.heads:
        yield "Each head has its own K and V."
    if not config.gives(*keys.head_size):
        yield f"The head size is {model.shape.head_size}, the hidden size over the heads."
    if not config.gives(TIED):
        yield f"The output layer is {'tied' if model.tied else 'not tied'} to the embedding."


def _refuse_keys(config: Config, patterns: dict[str, str]) -> None:
    for feature, pattern in patterns.items():
        for key, value in config.values.items():
            if value and re.fullmatch(pattern, key):
                raise config.refusal(f"{feature} ({key})")
