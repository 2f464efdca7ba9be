"""What a layout costs each rank, in multiply-adds per token of the forward pass."""

from __future__ import annotations

from dataclasses import dataclass

from mindspeed_tp.layout.model import ModelLayout, ModelShape

#: The sequence length that layouts are planned for. Changing it changes layouts.
REFERENCE_LENGTH = 2048

#: A bf16 weight, and its gradient, master copy and two Adam moments in float32.
BYTES_PER_PARAMETER = 18


def head_cost(shape: ModelShape, length: int = REFERENCE_LENGTH) -> int:
    """A query head's two projections, and its two causal products over half the sequence."""
    return shape.head_size * (2 * shape.hidden + length)


def gate_cost(shape: ModelShape) -> int:
    """A query head's output gate. Layouts of version 1 are planned without it."""
    return shape.head_size * shape.hidden if shape.output_gate else 0


def kv_cost(shape: ModelShape) -> int:
    return 2 * shape.head_size * shape.hidden


def ffn_column_cost(shape: ModelShape) -> int:
    return (3 if shape.gated else 2) * shape.hidden


def projections(layout: ModelLayout) -> tuple[int, ...]:
    """Each rank's cost in the linears of attention that are split by head."""
    hidden, attention = layout.shape.hidden, layout.attention
    linears = [(hidden, attention.qkv.split), (hidden, attention.projection.split)]
    if layout.shape.latent and layout.latent:
        sizes, splits = layout.shape.latent, layout.latent
        linears = [
            (sizes.query_down or hidden, splits.query),
            (sizes.key_value_down - sizes.rotary_key, splits.key_value),
            (hidden, splits.projection),
        ]
    return tuple(sum(n * split.sizes[rank] for n, split in linears) for rank in range(layout.ranks))


@dataclass(frozen=True)
class Work:
    """For each block of a model, each rank's work. Every block ends in a collective."""

    blocks: dict[str, tuple[float, ...]]

    @property
    def per_rank(self) -> list[float]:
        return [sum(shares) for shares in zip(*self.blocks.values(), strict=True)]

    @property
    def total(self) -> float:
        return sum(self.per_rank)

    @property
    def critical_path(self) -> float:
        """The time of a step: each block takes as long as its slowest rank."""
        return sum(map(max, self.blocks.values()))

    def device_use(self, useful: float | None = None, devices: int | None = None) -> float:
        """The part of the devices' time that goes into `useful` work; by default, all work."""
        return (useful or self.total) / (self.critical_path * (devices or len(self.per_rank)))


def work(layout: ModelLayout, layers: int, length: int = REFERENCE_LENGTH) -> Work:
    shape, attention = layout.shape, layout.attention
    head = head_cost(shape, length) + gate_cost(shape)
    blocks: dict[str, tuple[float, ...]] = {
        "attention": tuple(
            layers * (heads * head + len(attention.owned_groups(r)) * kv_cost(shape))
            for r, heads in enumerate(attention.heads.sizes)
        ),
        "mlp": layout.ffn.scaled(layers * ffn_column_cost(shape)).sizes,
    }
    if layout.vocabulary:
        blocks["output"] = layout.vocabulary.scaled(shape.hidden).sizes
    return Work(blocks)


def even_work(shape: ModelShape, ranks: int, layers: int, length: int = REFERENCE_LENGTH) -> Work:
    """Stock's split of a shape that divides."""
    head = head_cost(shape, length) + gate_cost(shape)
    whole = {
        "attention": layers * (shape.heads * head + shape.groups * kv_cost(shape)),
        "mlp": layers * shape.ffn * ffn_column_cost(shape),
    }
    if shape.vocabulary:
        whole["output"] = shape.vocabulary * shape.hidden
    return Work({name: (total / ranks,) * ranks for name, total in whole.items()})


def matrix_parameters(layout: ModelLayout, layers: int, tied: bool) -> list[int]:
    """Each rank's entries of weight matrices: its work, but for attention's own products."""
    counts = work(layout, layers, length=0)
    embedding = (0,) * layout.ffn.ranks if tied else counts.blocks.get("output")
    return [
        int(n + (embedding[rank] if embedding else 0)) for rank, n in enumerate(counts.per_rank)
    ]
