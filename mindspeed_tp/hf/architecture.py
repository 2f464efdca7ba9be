"""A Hugging Face model in Megatron's terms."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from mindspeed_tp.extras import Extras
from mindspeed_tp.hf.options import OPTIONS, as_words, pattern
from mindspeed_tp.hf.sizes import ModelSizes
from mindspeed_tp.layout import patterns

#: Values by their name in `OPTIONS` or in `Extras`. None leaves an option at its default.
Settings = dict[str, Any]


@dataclass(frozen=True)
class Architecture:
    sizes: ModelSizes
    settings: Settings

    @classmethod
    def of(cls, sizes: ModelSizes, settings: Settings) -> Architecture:
        """Combines the options that follow from `sizes` with the family's other `settings`."""
        shape, fields = sizes.shape, dict(sizes.fields)
        fields["swiglu"] = fields.pop("gated_linear_unit")
        if shape.groups == shape.heads:  # Megatron's default needs no flag.
            del fields["num_query_groups"]
        if sizes.pattern or not shape.has_dense_mlp:
            fields.pop("moe_layer_freq", None)
        if kinds := fields.get("linear_attention_freq"):
            fields["linear_attention_freq"] = pattern("linear_attention_freq", kinds)
        both = fields | settings
        return cls(sizes, {name: value for name, value in both.items() if value is not None})

    def with_mtp(self, layers: int) -> Architecture:
        sizes = self.sizes.with_mtp(layers)
        own = {name: each for name, each in self.settings.items() if name not in sizes.fields}
        return self.of(sizes, own)

    def __getitem__(self, name: str) -> Any:
        return self.settings.get(name, OPTIONS[name].default)

    @property
    def extras(self) -> Extras:
        return Extras(**{name: each for name, each in self.settings.items() if name not in OPTIONS})

    def is_affected_by(self, name: str) -> bool:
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
            "gdn": patterns.GATED_DELTA_NET in self.sizes.blocks,
            "mamba": patterns.MAMBA in self.sizes.blocks,
        }
        return bool(parts[OPTIONS[name].needs])

    def options(self) -> Settings:
        """Returns the Megatron options that the config sets."""
        names = (name for name in OPTIONS if name in self.settings and self.is_affected_by(name))
        return {name: self.settings[name] for name in names}

    def flags(self) -> list[str]:
        """Returns the model's flags for Megatron's `pretrain_gpt.py`, or its script for hybrids."""
        words = [word for each in self.options().items() for word in as_words(*each)]
        return words + self.extras.as_flags()
