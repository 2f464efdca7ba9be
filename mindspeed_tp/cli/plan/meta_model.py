"""Measures a dense model of any type in transformers, by building it on the meta device."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from mindspeed_tp.errors import UnsupportedError
from mindspeed_tp.hf import completion, hub
from mindspeed_tp.hf.config import Config
from mindspeed_tp.hf.sizes import TIED_FIELD, ModelSizes
from mindspeed_tp.layout import limits


def measure(config: Config) -> ModelSizes | None:
    """Returns the sizes of the causal language model that transformers builds, if it has one.

    Refuses the model unless these sizes account for every one of its matrices.
    """
    auto = hub.optional_import("transformers.models.auto.modeling_auto", "hf")
    if config["model_type"] not in auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        return None
    loaded = completion.load(config.values)
    if loaded.is_encoder_decoder:
        raise _refusal(config, "an encoder and a decoder")
    text = loaded.get_text_config()
    if text.to_dict().get("per_layer_config"):
        raise _refusal(config, "layers that differ in size")
    names = ("hidden_size", "num_attention_heads", "num_hidden_layers", "vocab_size")
    if missing := [name for name in names if not getattr(text, name, None)]:
        raise _refusal(config, f"no {missing[0]}")
    main = Config(config.file, {name: getattr(text, name) for name in names})
    hidden, vocabulary = main.size("hidden_size"), main.size("vocab_size")
    heads = main.size("num_attention_heads", limit=limits.MAX_HEADS)
    depth = main.size("num_hidden_layers", limit=limits.MAX_LAYERS)
    # `_layer_sizes` tells queries from keys by their width, so keys must not be the wider.
    if isinstance(groups := getattr(text, "num_key_value_heads", None), int) and groups > heads:
        limits.check_heads(heads, groups)

    model = _build(loaded)
    lists = (each for each in model.modules() if isinstance(each, nn.ModuleList))
    layers = next((each for each in lists if len(each) == depth), nn.ModuleList())
    found = [_layer_sizes(config, layer, hidden, heads) for layer in layers]
    if not found or any(each != found[0] for each in found):
        raise _refusal(config, "layers that differ in size, or are shared")

    words, output = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    if unexpected := list(set(output.shape) - {vocabulary, hidden}):
        keys = [key for key, value in config.values.items() if value in unexpected]
        sized_by = f"{' or '.join(keys) or unexpected}, not by vocab_size and hidden_size"
        raise _refusal(config, f"an output layer sized by {sized_by}")
    sizes = ModelSizes(
        found[0] | {"num_layers": depth, "vocab_size": vocabulary, TIED_FIELD: output is words}
    )
    replicated = sum(each.numel() for each in _matrices(model).values()) - sizes.split_parameters()
    # Position and token type embeddings are replicated, as is BERT's dense layer before its logits.
    tables = (each for each in model.modules() if isinstance(each, nn.Embedding))
    in_tables = sum(each.weight.numel() for each in tables) - vocabulary * hidden
    if replicated - in_tables not in (0, hidden**2):
        raise _refusal(config, "shared layers, or matrices outside its layers and embeddings")
    return replace(sizes, other_parameters=replicated)


def _refusal(config: Config, feature: str) -> UnsupportedError:
    return config.refusal(f"{feature} (model_type {config['model_type']})")


def _build(loaded: Any) -> Any:
    auto = hub.optional_import("transformers", "hf").AutoModelForCausalLM
    # A config can name remote code or an attention kernel on the hub. Neither is fetched.
    with completion.reporting_rejection(loaded.model_type), torch.device("meta"):
        return auto.from_config(loaded, trust_remote_code=False, attn_implementation="eager")


def _matrices(module: nn.Module) -> dict[str, nn.Parameter]:
    """Returns the weight matrices by name. Norms are left out, also those with a row per head."""
    return {
        name: weight
        for name, weight in module.named_parameters()
        if weight.ndim > 1 and weight.numel() and not name.endswith("norm.weight")
    }


def _layer_sizes(config: Config, layer: nn.Module, hidden: int, heads: int) -> dict[str, Any]:
    """Returns the sizes of a layer of ordinary attention and a dense MLP, and refuses any other."""
    # For each matrix, the length of the side that is not the hidden size.
    attention: list[int] = []
    mlp: list[int] = []
    for name, weight in _matrices(layer).items():
        if weight.ndim != 2 or hidden not in weight.shape:
            kinds = "experts, latent attention, recurrent layers or other unusual weights"
            raise _refusal(config, f"{kinds}, such as {name}")
        widths = attention if re.search("attn|attention", name.lower()) else mlp
        widths.append(weight.numel() // hidden)

    match sorted(attention):
        case [key, value, query, output] if key == value and query == output:
            pass
        case [query, fused_qkv]:  # The output projection is as wide as the queries.
            key = (fused_qkv - query) // 2
        case _:
            key = query = 0
    head_size = query // heads
    if not key or query % heads or key % head_size:
        misfit = f"that do not fit {heads} heads of equal head_dim"
        raise _refusal(config, f"attention matrices of widths {attention} {misfit}")
    match sorted(mlp):
        case [ffn, up] if up in (ffn, 2 * ffn):
            gated = up == 2 * ffn
        case [ffn, up, gate] if ffn == up == gate:
            gated = True
        case _:
            raise _refusal(config, f"MLP matrices of widths {mlp}")
    return {
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_query_groups": key // head_size,
        "kv_channels": head_size,
        "ffn_hidden_size": ffn,
        "gated_linear_unit": gated,
    }
