"""What `plan` knows of a model, whether from a Hugging Face config or from Megatron's flags."""

from __future__ import annotations

from dataclasses import dataclass

from mindspeed_tp.layout import ModelShape, cost, plan


@dataclass(frozen=True)
class ModelSizes:
    shape: ModelShape
    layers: int
    tied: bool
    #: Entries of the matrices that no TP size splits, such as learned position embeddings.
    replicated: int = 0
    #: In sentences, what the input does not settle and was taken for granted.
    assumed: tuple[str, ...] = ()

    def split_parameters(self, shape: ModelShape | None = None) -> int:
        """Of all ranks together. `shape` is this model's own, padded."""
        return cost.matrix_parameters(plan(shape or self.shape, 1), self.layers, self.tied)[0]
