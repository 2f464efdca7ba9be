"""A model's shape, and its layout on a tensor-parallel group."""

from __future__ import annotations

from dataclasses import dataclass, replace

from mindspeed_tp import environment
from mindspeed_tp.errors import UnsupportedError
from mindspeed_tp.layout.heads import HeadLayout
from mindspeed_tp.layout.split import Split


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

    def uneven_sizes(self, ranks: int) -> list[str]:
        """The sizes that stock Megatron cannot split over `ranks`, in words."""
        sizes = {f"{self.heads} heads": self.heads}
        if ranks % self.groups:
            sizes[f"{self.groups} KV groups"] = self.groups
        elif self.heads % ranks == 0:
            # Stock lets ranks share a group if they can cut its QKV rows evenly.
            rows = (self.heads * (1 + self.output_gate) + 2 * self.groups) * self.head_size
            sizes[f"{rows} QKV rows"] = rows
        sizes[f"FFN width {self.ffn}"] = self.ffn
        if self.vocabulary is not None:
            sizes[f"vocabulary {self.vocabulary}"] = self.vocabulary
        return [words for words, size in sizes.items() if size % ranks]


@dataclass(frozen=True)
class ModelLayout:
    shape: ModelShape
    attention: HeadLayout
    ffn: Split
    vocabulary: Split | None
    #: What else does not divide, in words: an expert's width, for example.
    also_uneven: tuple[str, ...] = ()

    def with_requested_vocabulary(self) -> ModelLayout:
        """For equally wide logits, a rank's first token is its rank times the largest shard."""
        if self.vocabulary is None or not environment.even_logits():
            return self
        total, ranks = self.vocabulary.total, self.vocabulary.ranks
        share = -(-total // ranks)
        if share * (ranks - 1) >= total:
            raise UnsupportedError(
                f"{environment.EVEN_LOGITS}=1 gives each rank {share} tokens of the vocabulary of "
                f"{total}, which leaves none for the last of {ranks} ranks. Pad the vocabulary to "
                f"{share * ranks}, use fewer ranks, or unset the variable."
            )
        return replace(self, vocabulary=Split.of_sequence(total, ranks))


def require_one_per_rank(count: int, what: str, ranks: int) -> None:
    if count < ranks:
        raise UnsupportedError(
            f"Cannot split {count} {what} over {ranks} tensor-parallel ranks: each rank needs at "
            f"least one. Use a tensor-parallel size of at most {count}, and give the other "
            "devices to data or pipeline parallelism."
        )


def check_heads(heads: int, groups: int, ranks: int) -> None:
    require_one_per_rank(heads, "attention heads", ranks)
    if groups < 1 or heads % groups:
        raise UnsupportedError(
            f"{heads} attention heads do not form {groups} equal KV groups. "
            f"Set num_query_groups to a divisor of {heads}."
        )
