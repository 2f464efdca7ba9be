"""The sizes of a whole model, which `plan` counts and the conversions check."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from operator import add
from types import SimpleNamespace
from typing import Any

from mindspeed_tp.layout import ModelShape, cost, patterns
from mindspeed_tp.layout.cost import WeightCounts

#: Whether the output layer uses the embedding's weight, in Hugging Face's words and in Megatron's.
TIED, TIED_FIELD = "tie_word_embeddings", "share_embeddings_and_output_weights"
#: The field for a hybrid's pattern, under the name that every release of Megatron takes.
PATTERN = "hybrid_override_pattern"


@dataclass(frozen=True)
class ModelSizes:
    """The sizes of a whole model, from a Hugging Face config or from Megatron's flags."""

    #: By the names of Megatron's config, with `vocab_size` and `TIED_FIELD` beside them.
    fields: dict[str, Any]
    #: The parameters in matrices outside the layers that are never split, such as for positions.
    other_parameters: int = 0
    #: A sentence for each thing that the input left open and that was assumed.
    assumed: tuple[str, ...] = ()
    #: In a hybrid, the symbols of one depth of multi-token prediction.
    mtp_pattern: str = ""

    @cached_property
    def shape(self) -> ModelShape:
        config = SimpleNamespace(**self.fields)
        return ModelShape.of_config(config, 1, config.vocab_size).in_pattern(config, self.pattern)

    @property
    def pattern(self) -> str:
        """The pattern of a `HybridModel`, or "" for a `GPTModel`."""
        return self.fields.get(PATTERN, "")

    @cached_property
    def kinds(self) -> list[str]:
        """Each layer's blocks, as symbols of `patterns`. A GPT's layer has two, such as `*E`."""
        if self.pattern:
            return list(patterns.layers_in(self.pattern))
        none = [0] * self.layers
        has_mixer = self.fields.get("linear_attention_freq", none)
        first = (patterns.GATED_DELTA_NET if each else patterns.ATTENTION for each in has_mixer)
        has_experts = self.fields.get("moe_layer_freq", none)
        second = (patterns.EXPERTS if each else patterns.MLP for each in has_experts)
        return list(map(add, first, second))

    @property
    def mtp_layers(self) -> int:
        return self.fields.get("mtp_num_layers") or 0

    @property
    def mtp_kinds(self) -> list[str]:
        """The layers in one depth of multi-token prediction. A GPT repeats its last one."""
        return list(self.mtp_pattern) if self.pattern else self.kinds[-1:]

    @cached_property
    def blocks(self) -> str:
        """The symbols of all blocks, also of those in multi-token prediction."""
        return "".join(self.kinds + self.mtp_kinds * self.mtp_layers)

    @property
    def layers(self) -> int:
        return self.fields["num_layers"]

    @property
    def tied(self) -> bool:
        return self.fields[TIED_FIELD]

    @property
    def top_k(self) -> int:
        return self.fields.get("moe_router_topk", 0)

    @cached_property
    def expert_layers(self) -> int:
        return self.blocks.count(patterns.EXPERTS)

    @property
    def replicated(self) -> int:
        """The number of parameters in all matrices that are never split."""
        routers = self.expert_layers * cost.router(self.shape)
        down = self.blocks.count(patterns.ATTENTION) * cost.down_projections(self.shape)
        return self.other_parameters + routers + down

    def changed(self, **fields: Any) -> ModelSizes:
        return replace(self, fields=self.fields | fields)

    def with_experts(
        self, number: int, width: int, shared_width: int | None, kinds: Iterable[int], top_k: int
    ) -> ModelSizes:
        """Returns a copy with `number` experts in each layer whose entry in `kinds` is true."""
        if not any(kinds := list(map(int, kinds))):
            return self
        if top_k > number:
            raise ValueError(
                f"Each token would be routed to {top_k} of {number} experts. Lower "
                "--moe-router-topk, or num_experts_per_tok in config.json."
            )
        return self.changed(
            num_moe_experts=number,
            moe_ffn_hidden_size=width,
            moe_shared_expert_intermediate_size=shared_width or None,
            moe_layer_freq=kinds,
            moe_router_topk=top_k,
        )

    def with_mtp(self, layers: int) -> ModelSizes:
        """Returns a copy with that many depths of multi-token prediction."""
        if not (layers or self.mtp_layers):
            return self
        model = self.changed(mtp_num_layers=layers or None)
        if not self.pattern:
            return model
        depths = [self.pattern.partition(patterns.MTP)[0], *[self.mtp_pattern] * layers]
        return model.changed(**{PATTERN: patterns.MTP.join(depths)})

    def assuming(self, *sentences: str) -> ModelSizes:
        return replace(self, assumed=(*self.assumed, *sentences))

    def dense_parameters(self, entries: WeightCounts, rank: int) -> int:
        """Counts the parameters in one TP rank's shards, without those of routed experts."""
        by_symbol = {patterns.OF_MIXERS[axis]: each for axis, each in entries.mixers.items()} | {
            patterns.ATTENTION: entries.attention,
            patterns.MLP: entries.mlp,
            patterns.EXPERTS: entries.shared_experts,
        }
        return (
            sum(self.blocks.count(symbol) * each.sizes[rank] for symbol, each in by_symbol.items())
            + self.mtp_layers * entries.mtp_projection.sizes[rank]
            + (1 if self.tied else 2) * entries.vocabulary.sizes[rank]
        )

    def split_parameters(self) -> int:
        """Counts the parameters of all matrices that are split, over all ranks."""
        entries, experts = WeightCounts.of_stock(self.shape, 1), self.shape.experts
        in_experts = self.expert_layers * experts.number * entries.expert.total if experts else 0
        return self.dense_parameters(entries, 0) + in_experts
