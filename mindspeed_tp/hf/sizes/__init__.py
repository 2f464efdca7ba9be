"""A model's sizes from its config. `plan` needs no more, so this does without `transformers`."""

from __future__ import annotations

from mindspeed_tp.hf.config import Config
from mindspeed_tp.hf.sizes.dense import DENSE_FAMILIES, SizeKeys
from mindspeed_tp.hf.sizes.experts import EXPERT_FAMILIES
from mindspeed_tp.hf.sizes.model import ModelSizes
from mindspeed_tp.layout import ModelShape, limits

#: By `model_type`.
KEYS = DENSE_FAMILIES | EXPERT_FAMILIES
TIED = "tie_word_embeddings"


def read(config: Config, family: SizeKeys) -> ModelSizes:
    def size(keys: tuple[str, ...], if_absent: int | None, derived: int | None) -> int:
        absent = not any(key in config.values for key in keys)
        return config.size(*keys, default=if_absent if absent and if_absent else derived)

    config = config.with_defaults(family.defaults)
    hidden = config.size(*family.hidden)
    heads = config.size(*family.heads, limit=limits.MAX_HEADS)
    if hidden < heads and not config.gives(*family.head_size):
        raise ValueError(f"{config.file} has {heads} heads, but a hidden size of only {hidden}.")
    shape = ModelShape(
        hidden=hidden,
        heads=heads,
        groups=size(family.groups, family.default_groups, derived=heads),
        head_size=size(family.head_size, family.default_head_size, derived=hidden // heads),
        ffn=config.size(*family.ffn, default=4 * hidden if family.derives_ffn else None),
        gated=family.gated,
        vocabulary=config.size(*family.vocabulary),
    )
    positions = size(family.positions, family.default_positions, None) if family.positions else 0
    model = ModelSizes(
        shape,
        layers=config.size(*family.layers, limit=limits.MAX_LAYERS),
        tied=config.switch(TIED, family.tied),
        replicated=positions * hidden,
    )
    return family.correct(config, model) if family.correct else model
