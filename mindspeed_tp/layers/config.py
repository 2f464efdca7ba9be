"""Megatron's config, for a model with parts that Megatron has no option for."""

from dataclasses import dataclass, field

from megatron.core.transformer import MLATransformerConfig, TransformerConfig

from mindspeed_tp.extras import Extras


@dataclass
class ConfigWithExtras(TransformerConfig):
    #: A field, because `dataclasses.replace` would drop a plain attribute, and so change the model.
    mindspeed_tp_extras: Extras = field(default_factory=Extras)


@dataclass
class LatentConfigWithExtras(MLATransformerConfig):
    mindspeed_tp_extras: Extras = field(default_factory=Extras)


@dataclass
class ConfigWithYarn(ConfigWithExtras):
    """Adds fields for YaRN's settings, which Megatron reads as plain attributes of its config.

    It is a separate class because attention applies YaRN's scale whenever they exist.
    """

    yarn_rotary_scaling_factor: float = 1.0
    yarn_original_max_position_embeddings: int = 4096
    yarn_beta_fast: float = 32.0
    yarn_beta_slow: float = 1.0
    yarn_mscale: float = 1.0
    yarn_mscale_all_dim: float = 0.0
    yarn_correction_range_round_to_int: bool = True
