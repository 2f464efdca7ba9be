"""The word embedding, for a vocabulary of any size."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import ModelParallelConfig
from megatron.core.tensor_parallel.layers import VocabParallelEmbedding
from torch import Tensor
from torch.distributed import ProcessGroup

from mindspeed_tp.collectives import functions, sequence
from mindspeed_tp.layers.sharded import (
    InitMethod,
    ShardedLayer,
    tp_group_or_default,
    unless_patched,
)
from mindspeed_tp.layout import Partition
from mindspeed_tp.ops.indices import require_in_vocabulary

_DIMS = {"weight": 0}


class UnalignedVocabParallelEmbedding(ShardedLayer, VocabParallelEmbedding):
    """Megatron's `VocabParallelEmbedding`, with an optional `partition` of the vocabulary."""

    sharded_dims = _DIMS

    def construct(
        self,
        allocate: Callable[..., None],
        num_embeddings: int,
        embedding_dim: int,
        *,
        init_method: InitMethod,
        config: ModelParallelConfig,
        tp_group: ProcessGroup | None = None,
        partition: Partition | None = None,
        **options: Any,
    ) -> None:
        group = tp_group_or_default(tp_group)
        partition = self._choose_partition(partition, num_embeddings, 1, group)
        rows = partition.split.rows(group.rank())
        allocate(
            len(rows) * group.size(),
            embedding_dim,
            init_method=init_method,
            config=self._allocation_config(config, partition),
            tp_group=group,
            **options,
        )
        self.num_embeddings = num_embeddings
        self._adopt_shard(config, partition, init_method)

    def _mark_shard(self, config: ModelParallelConfig, partition: Partition, stride: int) -> None:
        super()._mark_shard(config, partition, stride)
        rows = partition.split.rows(self.tp_group.rank())
        self.vocab_start_index, self.vocab_end_index = rows.start, rows.stop
        self.num_embeddings_per_partition = len(rows)

    @torch.compiler.disable
    def forward(self, input_: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if len(self.weight):
            return self._look_up(input_, *args, **kwargs)
        # The ids of other ranks are looked up as row 0 and then zeroed, so there must be one.
        object.__setattr__(self, "weight", F.pad(self.weight, (0, 0, 0, 1)))
        try:
            return self._look_up(input_, *args, **kwargs)
        finally:
            object.__delattr__(self, "weight")

    @unless_patched
    def _look_up(self, input_: Tensor) -> Tensor:
        """`[batch, sequence]` ids to vectors: sequence first if reduce-scattered, as in stock."""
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
