"""A Hugging Face model in Megatron's terms."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from mindspeed_tp.extras import Extras
from mindspeed_tp.hf.options import OPTIONS, as_words
from mindspeed_tp.hf.sizes import ModelSizes

#: Values by their name in `OPTIONS` or in `Extras`. None leaves an option at its default.
Settings = dict[str, Any]


@dataclass(frozen=True)
class Architecture:
    sizes: ModelSizes
    settings: Settings

    @classmethod
    def of(cls, sizes: ModelSizes, settings: Settings) -> Architecture:
        """Combines the options that follow from `sizes` with the family's other `settings`."""
        both = _of_sizes(sizes) | settings
        return cls(sizes, {name: value for name, value in both.items() if value is not None})

    def __getitem__(self, name: str) -> Any:
        return self.settings.get(name, OPTIONS[name].default)

    @property
    def extras(self) -> Extras:
        return Extras(**{name: each for name, each in self.settings.items() if name not in OPTIONS})

    def is_affected_by(self, name: str) -> bool:
        """Returns whether the option has any effect on this model."""
        latent, experts = self.sizes.shape.latent, self.sizes.shape.experts
        parts = {
            "": True,
            "rope": self["position_embedding_type"] in ("rope", "yarn"),
            "rope scaling": self["rope_scaling"],
            "yarn": self["position_embedding_type"] == "yarn",
            "window": self["window_size"],
            "latent attention": latent,
            "latent yarn": latent and self["rope_type"] == "yarn",
            "experts": experts,
            "softmax router": experts and self["moe_router_score_function"] == "softmax",
        }
        return bool(parts[OPTIONS[name].needs])

    def options(self) -> Settings:
        """Returns the Megatron options that the config sets."""
        names = (name for name in OPTIONS if name in self.settings and self.is_affected_by(name))
        return {name: self.settings[name] for name in names}

    def flags(self) -> list[str]:
        """Returns the model's flags for Megatron's `pretrain_gpt.py`."""
        words = [word for each in self.options().items() for word in as_words(*each)]
        return words + self.extras.as_flags()


def _of_sizes(sizes: ModelSizes) -> Settings:
    shape = sizes.shape
    settings: Settings = {
        "num_layers": sizes.layers,
        "hidden_size": shape.hidden,
        "ffn_hidden_size": shape.ffn,
        "num_attention_heads": shape.heads,
        "kv_channels": shape.head_size,
        "num_query_groups": None if shape.groups == shape.heads else shape.groups,
        "vocab_size": shape.vocabulary,
        "share_embeddings_and_output_weights": sizes.tied,
        "swiglu": shape.gated,
    }
    if latent := shape.latent:
        settings |= {
            "multi_latent_attention": True,
            "q_lora_rank": latent.query_down,
            "kv_lora_rank": latent.key_value_down - latent.rotary_key,
            "qk_head_dim": latent.query_per_head - latent.rotary_key,
            "qk_pos_emb_head_dim": latent.rotary_key,
            "v_head_dim": latent.value_per_head,
        }
    if experts := shape.experts:
        settings |= {
            "num_moe_experts": experts.number,
            "moe_ffn_hidden_size": experts.width,
            "moe_layer_freq": None if experts.in_every_layer else list(sizes.layer_kinds),
            "moe_shared_expert_intermediate_size": experts.shared_width,
            "moe_router_topk": sizes.top_k,
        }
    return settings
