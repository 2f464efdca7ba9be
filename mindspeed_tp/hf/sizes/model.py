"""A model's sizes, whether from a Hugging Face config or from Megatron's flags."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

from mindspeed_tp.layout import ModelShape, cost
from mindspeed_tp.layout.cost import Entries
from mindspeed_tp.layout.model import Experts, Latent


@dataclass(frozen=True)
class ModelSizes:
    shape: ModelShape
    layers: int
    tied: bool
    #: Entries of the matrices that no TP size splits, such as learned position embeddings.
    replicated: int = 0
    #: In sentences, what the input does not settle and was taken for granted.
    assumed: tuple[str, ...] = ()
    #: For each layer, 1 if it has experts. Empty for a dense model.
    layer_kinds: tuple[int, ...] = ()
    top_k: int = 0

    @property
    def expert_layers(self) -> int:
        return sum(self.layer_kinds)

    def with_experts(
        self, number: int, width: int, shared_width: int | None, kinds: Iterable[int], top_k: int
    ) -> ModelSizes:
        kinds = tuple(map(int, kinds))
        if not any(kinds):
            return self
        if top_k > number:
            raise ValueError(
                f"A token is to visit {top_k} of {number} experts. Lower --moe-router-topk, or a "
                "config's num_experts_per_tok."
            )
        experts = Experts(width, 1, shared_width or None, all(kinds), number)
        shape = replace(self.shape, experts=experts)
        routers = self.replicated + sum(kinds) * cost.router(shape)
        return replace(self, shape=shape, replicated=routers, layer_kinds=kinds, top_k=top_k)

    def with_latent_attention(
        self, query_rank: int | None, kv_rank: int, plain: int, rotary: int, value: int
    ) -> ModelSizes:
        """A key has `plain` features and `rotary` ones."""
        latent = Latent(query_rank, kv_rank + rotary, plain + rotary, plain + value, value)
        shape = replace(self.shape, groups=self.shape.heads, output_gate=False, latent=latent)
        down = self.replicated + self.layers * cost.down_projections(shape)
        return replace(self, shape=shape, replicated=down)

    def assuming(self, *sentences: str) -> ModelSizes:
        return replace(self, assumed=(*self.assumed, *sentences))

    def dense_parameters(self, entries: Entries, rank: int) -> int:
        """The share of a tensor-parallel rank."""
        return (
            self.layers * entries.attention.sizes[rank]
            + (self.layers - self.expert_layers) * entries.mlp.sizes[rank]
            + self.expert_layers * entries.shared_experts.sizes[rank]
            + (1 if self.tied else 2) * entries.vocabulary.sizes[rank]
        )

    def split_parameters(self) -> int:
        """Of all ranks together."""
        entries, experts = Entries.of_stock(self.shape, 1), self.shape.experts
        in_experts = self.expert_layers * experts.number * entries.expert.total if experts else 0
        return self.dense_parameters(entries, 0) + in_experts
