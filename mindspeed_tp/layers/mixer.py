"""What all mixers do between their input projection and their recurrence, and after it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from math import gcd

import torch
from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor
from torch.distributed import ProcessGroup

from mindspeed_tp.backends.from_host import to_device
from mindspeed_tp.collectives import functions
from mindspeed_tp.collectives.context_parallel import check_length, in_token_order, own_positions
from mindspeed_tp.layers.attention import repeat_groups
from mindspeed_tp.layout import Split
from mindspeed_tp.layout.mixers import MixerLayout
from mindspeed_tp.layout.queries import shifted
from mindspeed_tp.ops.attention.assembly import assembled
from mindspeed_tp.ops.attention.masks import lengths_and_padding, read_bounds
from mindspeed_tp.ops.parts import rows_of
from mindspeed_tp.ops.pass_cache import cached_for


@dataclass(frozen=True)
class MixerCall:
    """One call of a mixer on this rank, with tensors of `[batch, tokens, ...]`.

    A recurrence needs the whole sequence. So context-parallel ranks gather it, and share out the
    heads of their TP rank instead.
    """

    layout: MixerLayout
    tp_group: ProcessGroup
    cp_group: ProcessGroup
    #: The length of each document with its padding, in the whole sequence.
    documents: tuple[int, ...]
    device: torch.device

    @classmethod
    def of(
        cls,
        projected: Tensor,
        packing: PackedSeqParams | None,
        layout: MixerLayout,
        groups: tuple[ProcessGroup, ProcessGroup],
    ) -> MixerCall:
        """`projected` is `[tokens, batch, features]`, and `groups` are the TP and the CP group."""
        documents = (len(projected) * groups[1].size(),)
        if packing is not None:
            if projected.size(1) != 1:
                size = projected.size(1)
                raise ValueError(f"A packed sequence needs a micro-batch of 1, not {size}.")
            found = lengths_and_padding(*read_bounds(packing), documents[0])
            documents = tuple(map(sum, found))  # type: ignore[assignment]
        for length in documents:
            check_length(length, groups[1].size())
        return cls(layout, *groups, documents, projected.device)

    @cached_property
    def _shares(self) -> Split | None:
        """Each CP rank's number of heads. None if all compute all, as where there are too few."""
        heads, ranks = self.layout.heads.sizes[self.tp_group.rank()], self.cp_group.size()
        return Split.balanced(heads, ranks) if 1 < ranks <= heads else None

    @cached_property
    def heads(self) -> range:
        """The heads that this rank computes."""
        of_tp_rank = self.layout.heads.rows(self.tp_group.rank())
        if self._shares is None:
            return of_tp_rank
        return shifted(self._shares.rows(self.cp_group.rank()), of_tp_rank.start)

    @property
    def bounds(self) -> Tensor | None:
        """Where each document begins and the last one ends, if there are several."""
        ends = [0, *accumulate(self.documents)]
        return self._on_device(
            "bounds", lambda: torch.tensor(ends, dtype=torch.int32, device="cpu")
        )

    @property
    def positions(self) -> Tensor | None:
        """Each token's place in its document, if there are several."""
        runs = (torch.arange(length, device="cpu") for length in self.documents)
        return self._on_device("positions", lambda: torch.cat(list(runs)))

    @property
    def document_numbers(self) -> Tensor | None:
        """The number of each token's document, as `[1, tokens]`, if there are several."""

        def numbers() -> Tensor:
            return torch.repeat_interleave(torch.tensor(self.documents, device="cpu"))[None].int()

        return self._on_device("numbers", numbers)

    @property
    def needs_no_other_rank(self) -> bool:
        """Whether this rank computes all of its heads, from rows that it holds itself."""
        return not (self.layout.sends_features or self._shares)

    def _on_device(self, name: str, make: Callable[[], Tensor]) -> Tensor | None:
        if len(self.documents) == 1:
            return None
        return cached_for((), (name, self.documents), lambda: to_device(make(), self.device))

    def whole_sequence(self, projected: Tensor) -> Tensor:
        """Maps this CP rank's `[tokens, batch, features]` to `[batch, all tokens, features]`."""
        if (ranks := self.cp_group.size()) > 1:
            split = Split((len(projected),) * ranks)
            by_rank = functions.gather(projected, split, self.cp_group, sum_gradients=True)
            parts = by_rank.unflatten(0, (ranks, -1)).split([n // ranks for n in self.documents], 1)
            projected = torch.cat(list(map(in_token_order, parts)))
        return projected.transpose(0, 1)

    def of_heads(self, of_tp_rank: Tensor, dim: int = -1) -> Tensor:
        """Narrows the features of all heads of this TP rank to those of `heads`."""
        if self._shares is None:
            return of_tp_rank
        size = of_tp_rank.size(dim) // self._shares.total
        own = self._shares.scaled(size).rows(self.cp_group.rank())
        return of_tp_rank.narrow(dim, own.start, len(own)).contiguous()

    def shared_for_heads(self, first: Tensor, second: Tensor, each_head: bool) -> list[Tensor]:
        """Maps the two shared vectors of the groups that this rank owns to those of its heads.

        `[batch, tokens, own groups x state size]` become `[batch, tokens, copies, state size]`.
        Equally many heads follow each copy: one with `each_head`, or else as many as can.
        """
        layout, size, rank = self.layout, self.layout.mixer.state_size, self.tp_group.rank()
        shape = layout.groups.sizes[rank], size
        pairs = torch.cat([first.unflatten(-1, shape), second.unflatten(-1, shape)], dim=-1)
        if layout.groups_span_ranks:
            needed = lambda peer: [layout.groups_of(layout.heads.rows(peer))]  # noqa: E731
            pairs = assembled(pairs.mT, layout.groups, needed, self.tp_group)[0].mT
        first_group = layout.groups_of(layout.heads.rows(rank)).start
        used = shifted(layout.groups_of(self.heads), -first_group)
        pairs = pairs.narrow(2, used.start, len(used))
        sizes = layout.group_sizes(self.heads)
        copies = sizes if each_head else [count // gcd(*sizes) for count in sizes]
        return repeat_groups(pairs, copies).split(size, dim=-1)

    def scalars_for_heads(self, *owned: Tensor) -> tuple[Tensor, ...]:
        """Maps the scalars whose rows this rank holds to those of `heads`."""
        layout, stacked = self.layout, torch.stack(owned)
        if layout.scalars != layout.heads:
            needed = lambda peer: [layout.heads.rows(peer)]  # noqa: E731
            (stacked,) = assembled(stacked, layout.scalars, needed, self.tp_group)
        return self.of_heads(stacked).unbind()

    def own_tokens(self, output: Tensor) -> Tensor:
        """Maps `[batch, all tokens, heads x size]` to the output projection's input."""
        output, peers = output.transpose(0, 1), self.cp_group
        if peers.size() == 1:
            return output.contiguous()
        if self._shares is not None:
            split = self._shares.scaled(self.layout.mixer.head_size)
            output = functions.gather(output, split, peers, dim=-1, sum_gradients=True)
        starts = accumulate(self.documents, initial=0)
        spans = [
            shifted(span, start)
            for start, length in zip(starts, self.documents, strict=False)
            for span in own_positions(length, peers)
        ]
        return torch.cat(rows_of(output, spans))
