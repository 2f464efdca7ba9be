"""A model's shape, and its layout on a tensor-parallel group."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from mindspeed_tp.layout import axes, patterns
from mindspeed_tp.layout.heads import HeadLayout
from mindspeed_tp.layout.mixers import Mixer, MixerLayout
from mindspeed_tp.layout.reasons import Reason
from mindspeed_tp.layout.split import Split


class Experts(NamedTuple):
    width: int
    #: The size of the experts' own tensor-parallel group.
    ranks: int
    shared_width: int | None = None
    #: Whether no layer has a dense MLP.
    in_every_layer: bool = False
    number: int = 1
    #: The expert-parallel size.
    parallel: int = 1
    #: The experts' input and output width, where tokens are projected down for them.
    latent_size: int | None = None

    @classmethod
    def of_config(cls, config: Any, ranks: int) -> Experts:
        every = config.moe_layer_freq  # a period, or a 0 or a 1 for each layer
        return cls(
            width=config.moe_ffn_hidden_size or config.ffn_hidden_size,
            ranks=getattr(config, "expert_tensor_parallel_size", None) or ranks,
            shared_width=getattr(config, "moe_shared_expert_intermediate_size", None) or None,
            in_every_layer=1 in (every, config.num_layers)
            if isinstance(every, int)
            else all(every),
            number=config.num_moe_experts,
            parallel=getattr(config, "expert_model_parallel_size", 1),
            latent_size=getattr(config, "moe_latent_size", None) or None,
        )

    @property
    def counts(self) -> Split:
        """How many experts each rank of the expert-parallel group has."""
        return Split.balanced(self.number, self.parallel)


class Latent(NamedTuple):
    """The output features of multi-latent attention's projections."""

    #: None where the query is not compressed.
    query_down: int | None
    key_value_down: int
    query_per_head: int
    key_value_per_head: int
    value_per_head: int

    @classmethod
    def of_config(cls, config: Any) -> Latent:
        plain, rotary, value = config.qk_head_dim, config.qk_pos_emb_head_dim, config.v_head_dim
        key_value_down = config.kv_lora_rank + rotary
        return cls(config.q_lora_rank, key_value_down, plain + rotary, plain + value, value)

    @property
    def rotary_key(self) -> int:
        """The features of a key that all heads share, and that skip the up-projection."""
        return self.query_per_head - (self.key_value_per_head - self.value_per_head)


@dataclass(frozen=True)
class ModelShape:
    """The sizes that decide a layout. `vocabulary` is None for a model without one."""

    hidden: int
    heads: int
    groups: int
    head_size: int
    ffn: int
    gated: bool
    vocabulary: int | None = None
    output_gate: bool = False
    experts: Experts | None = None
    latent: Latent | None = None
    #: Whether it has multi-token prediction.
    mtp: bool = False
    mixers: tuple[Mixer, ...] = ()
    #: The name and the size of each axis that a new kind of layer has added.
    other_axes: tuple[tuple[str, int], ...] = ()
    #: Each tensor-parallel rank's relative speed, if the ranks differ.
    speeds: tuple[int, ...] = ()

    @classmethod
    def of_config(cls, config: Any, ranks: int, vocabulary: int | None) -> ModelShape:
        """Reads a `TransformerConfig`, or anything with its field names, for the TP size `ranks`.

        Flags and Hugging Face configs are translated to those names, and then read here too.
        """
        latent = getattr(config, "multi_latent_attention", False)
        has_experts = getattr(config, "num_moe_experts", None)
        return cls(
            hidden=config.hidden_size,
            heads=config.num_attention_heads,
            groups=config.num_attention_heads if latent else config.num_query_groups,
            head_size=config.kv_channels,
            ffn=config.ffn_hidden_size,
            gated=config.gated_linear_unit,
            vocabulary=vocabulary,
            output_gate=getattr(config, "attention_output_gate", False) and not latent,
            experts=Experts.of_config(config, ranks) if has_experts else None,
            latent=Latent.of_config(config) if latent else None,
            mtp=bool(getattr(config, "mtp_num_layers", None)),
            mixers=Mixer.all_of(config),
        )

    def in_pattern(self, config: Any, pattern: str) -> ModelShape:
        """Returns the shape of a hybrid model, whose pattern says which layers it has."""
        if not pattern:
            return self
        experts = self.experts and self.experts._replace(in_every_layer=patterns.MLP not in pattern)
        mtp = self.mtp or patterns.MTP in pattern
        return replace(self, experts=experts, mtp=mtp, mixers=Mixer.all_of(config, pattern))

    def speeds_on(self, ranks: int) -> tuple[int, ...]:
        """Returns the speeds in a group of `ranks`. One of another size is not the TP group."""
        return self.speeds if len(self.speeds) == ranks else ()

    @property
    def widths_per_head(self) -> tuple[int, ...]:
        """The features that a query head has in each of attention's linears."""
        if latent := self.latent:
            return latent.query_per_head, latent.key_value_per_head, latent.value_per_head
        return (self.head_size,)

    @property
    def key_and_value_size(self) -> tuple[int, int]:
        if latent := self.latent:
            return latent.query_per_head, latent.value_per_head
        return self.head_size, self.head_size

    @property
    def expert_input(self) -> int:
        """The width of the tokens that travel to the routed experts."""
        return (self.experts and self.experts.latent_size) or self.hidden

    @property
    def has_dense_mlp(self) -> bool:
        return not (self.experts and self.experts.in_every_layer)

    @property
    def qkv_rows(self) -> int:
        return (self.heads * (1 + self.output_gate) + 2 * self.groups) * self.head_size

    def uneven_sizes(self, ranks: int) -> list[Reason]:
        """Returns a reason for each size that stock Megatron cannot split over `ranks`."""
        sizes = [(axes.HEADS, "{} heads", self.heads, ranks)]
        if ranks % self.groups:
            sizes.append((axes.HEADS, "{} KV groups", self.groups, ranks))
        elif self.heads % ranks == 0:
            # Stock lets ranks share a group if they can split its QKV rows evenly.
            sizes.append((axes.HEADS, "{} QKV rows", self.qkv_rows, ranks))
        if self.has_dense_mlp:
            sizes.append((axes.FFN, "FFN width {}", self.ffn, ranks))
        sizes.append((axes.VOCABULARY, "vocabulary {}", self.vocabulary or 0, ranks))
        if experts := self.experts:
            sizes.append((axes.EXPERT_WIDTH, "expert width {}", experts.width, experts.ranks))
            shared = experts.shared_width or 0
            sizes.append((axes.SHARED_EXPERT_WIDTH, "shared expert width {}", shared, ranks))
        if self.mtp:
            sizes.append((axes.MTP, "MTP projection width {}", self.hidden, ranks))
        sizes += [(axis, f"{axis}={{}}", size, ranks) for axis, size in self.other_axes]
        reasons = [Reason(text.format(n), axis) for axis, text, n, parts in sizes if n % parts]
        mixers = (each for each in self.mixers if not each.divides(ranks))
        return reasons + [Reason(f"{each.groups} {each.names[1]}", each.axis) for each in mixers]


@dataclass(frozen=True)
class ModelLayout:
    """How a model is split: `layout["ffn"]` is the `Split` of that axis.

    `splits` has only the axes that the model has. `layout/axes.py` lists their names.
    """

    shape: ModelShape
    #: What the split of the heads means for K, V and the fused QKV rows.
    attention: HeadLayout
    splits: Mapping[str, Split]
    #: What the split of each mixer's heads means for its other sizes, by its axis.
    mixers: Mapping[str, MixerLayout] = field(default_factory=dict)

    def __getitem__(self, axis: str) -> Split:
        return self.splits[axis]

    @property
    def uneven(self) -> frozenset[str]:
        """The names of the axes whose shards differ in size."""
        return frozenset(axis for axis, split in self.splits.items() if not split.even)

    @property
    def ranks(self) -> int:
        return self[axes.HEADS].ranks

    def attention_widths(self) -> dict[str, Split]:
        """Returns the split features of each of attention's linears that is split by head."""
        heads = self.attention
        if not self.shape.latent:
            return {"qkv": heads.qkv, "projection": heads.projection}
        names = "latent_query", "latent_key_value", "latent_projection"
        return dict(zip(names, map(heads.features, self.shape.widths_per_head), strict=True))
