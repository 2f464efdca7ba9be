"""A model's shape, and its layout on a tensor-parallel group."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from mindspeed_tp.layout.heads import HeadLayout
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

    @property
    def counts(self) -> Split:
        """Over the expert-parallel group."""
        return Split.balanced(self.number, self.parallel)


class Latent(NamedTuple):
    """The output features of multi-latent attention's projections."""

    #: None where the query is not compressed.
    query_down: int | None
    key_value_down: int
    query_per_head: int
    key_value_per_head: int
    value_per_head: int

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
    def qkv_rows(self) -> int:
        return (self.heads * (1 + self.output_gate) + 2 * self.groups) * self.head_size

    def uneven_sizes(self, ranks: int) -> list[str]:
        """The sizes that stock Megatron cannot split over `ranks`, in words."""
        sizes = [("{} heads", self.heads, ranks)]
        if ranks % self.groups:
            sizes.append(("{} KV groups", self.groups, ranks))
        elif self.heads % ranks == 0:
            # Stock lets ranks share a group if they can cut its QKV rows evenly.
            sizes.append(("{} QKV rows", self.qkv_rows, ranks))
        if not (self.experts and self.experts.in_every_layer):
            sizes.append(("FFN width {}", self.ffn, ranks))
        sizes.append(("vocabulary {}", self.vocabulary or 0, ranks))
        if self.experts:
            sizes.append(("expert width {}", self.experts.width, self.experts.ranks))
            sizes.append(("shared expert width {}", self.experts.shared_width or 0, ranks))
        if self.mtp:
            sizes.append(("MTP projection width {}", self.hidden, ranks))
        return [words.format(size) for words, size, parts in sizes if size % parts]


class LatentLayout(NamedTuple):
    query_down: Split | None
    key_value_down: Split
    query: Split
    key_value: Split
    projection: Split


@dataclass(frozen=True)
class ModelLayout:
    """Every split of a model's parameters. A part that the model lacks is None."""

    shape: ModelShape
    attention: HeadLayout
    ffn: Split
    vocabulary: Split | None = None
    experts: Split | None = None
    shared_experts: Split | None = None
    latent: LatentLayout | None = None
    mtp_projection: Split | None = None

    @property
    def ranks(self) -> int:
        return self.ffn.ranks

    @property
    def expert_counts(self) -> Split | None:
        """Over the expert-parallel group. None where the experts divide, as stock needs."""
        experts = self.shape.experts
        return experts.counts if experts and not experts.counts.even else None

    def splits(self) -> dict[str, Split]:
        """Those that the model has parameters for, under the names that checkpoints record."""
        splits: dict[str, Split | None] = {"heads": self.attention.heads}
        if self.latent:
            splits |= {f"latent_{name}": split for name, split in self.latent._asdict().items()}
        else:
            splits |= {
                "qkv": self.attention.qkv.split,
                "projection": self.attention.projection.split,
            }
        if not (self.shape.experts and self.shape.experts.in_every_layer):
            splits["ffn"] = self.ffn
        for name in ("vocabulary", "experts", "expert_counts", "shared_experts", "mtp_projection"):
            splits[name] = getattr(self, name)
        return {name: split for name, split in splits.items() if split}

    def layer_widths(self) -> dict[str, Split]:
        """The splits of the linears inside the layers, which is where FP8 applies."""
        others = (
            "heads",
            "vocabulary",
            "expert_counts",
            "latent_query_down",
            "latent_key_value_down",
        )
        return {name: split for name, split in self.splits().items() if name not in others}

    def of_mlp(self, width: int, ranks: int) -> Split | None:
        return _first_of_size(width, ranks, self.ffn, self.experts, self.shared_experts)

    def of_linear(self, features: int, ranks: int) -> Split | None:
        """For a layer that Megatron builds by its class, and so is known only by its size."""
        down = (self.latent.query_down, self.latent.key_value_down) if self.latent else ()
        return _first_of_size(features, ranks, self.vocabulary, self.mtp_projection, *down)


def _first_of_size(total: int, ranks: int, *splits: Split | None) -> Split | None:
    for split in splits:
        if split and (split.total, split.ranks) == (total, ranks):
            return split
    return None
