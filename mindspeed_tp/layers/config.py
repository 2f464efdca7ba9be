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
