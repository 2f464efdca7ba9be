"""The word embedding, for a vocabulary of any size."""

from __future__ import annotations

from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from megatron.core.tensor_parallel.layers import VocabParallelEmbedding
from torch import Tensor

from mindspeed_tp.collectives import functions, sequence
from mindspeed_tp.layers.shard_spec import ShardSpec
from mindspeed_tp.layers.sharded import ShardedLayer, unless_patched
from mindspeed_tp.ops.indices import require_in_vocabulary


class UnalignedVocabParallelEmbedding(ShardedLayer, VocabParallelEmbedding):
    """Megatron's `VocabParallelEmbedding`, for a vocabulary of any size.

    Each rank looks up the ids in its `[own tokens, hidden]` weight and gives zeros for the others.
    The sum over the ranks is `weight[ids]`.
    """

    size_arguments, split_argument = ("num_embeddings", "embedding_dim"), "num_embeddings"
    split_dims: ClassVar[dict[str, int]] = {"weight": 0}

    def _set_spec(self, spec: ShardSpec) -> None:
        super()._set_spec(spec)
        (tokens,) = spec.own
        self.vocab_start_index, self.vocab_end_index = tokens.start, tokens.stop
        self.num_embeddings_per_partition = len(tokens)

    @torch.compiler.disable
    def forward(self, input_: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if len(self.weight):
            return self._look_up(input_, *args, **kwargs)
        # Other ranks' ids are looked up as row 0 and then zeroed, so an empty shard needs a row.
        object.__setattr__(self, "weight", F.pad(self.weight, (0, 0, 0, 1)))
        try:
            return self._look_up(input_, *args, **kwargs)
        finally:
            object.__delattr__(self, "weight")

    @unless_patched
    def _look_up(self, input_: Tensor) -> Tensor:
        """Maps `[batch, sequence]` ids to `[batch, sequence, hidden]`.

        With `reduce_scatter_embeddings`, the result is `[own tokens, batch, hidden]`.
        """
        require_in_vocabulary(input_, self.num_embeddings, "Token id")
        ids = input_.transpose(0, 1) if self.reduce_scatter_embeddings else input_
        elsewhere = (ids < self.vocab_start_index) | (ids >= self.vocab_end_index)
        ids = (ids - self.vocab_start_index).masked_fill_(elsewhere, 0)
        # The backward pass of F.embedding is not deterministic on accelerators.
        vectors = self.weight[ids] if self.deterministic_mode else F.embedding(ids, self.weight)
        if self.tp_group.size() == 1:
            return vectors
        vectors.masked_fill_(elsewhere[..., None], 0)
        if not self.reduce_scatter_embeddings:
            return functions.all_reduce(vectors, self.tp_group)
        rows = sequence.split_of_whole(len(vectors), self.tp_group)
        return functions.reduce_scatter(vectors, rows, self.tp_group)
