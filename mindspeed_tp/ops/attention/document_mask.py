"""A causal mask that is stored as the lengths of its documents."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeGuard

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.utils._pytree import tree_map_only

from mindspeed_tp.backends.from_host import to_device

#: For each sample, the lengths of its documents.
Lengths = tuple[tuple[int, ...], ...]


def hidden_keys(lengths: Lengths, positions: Tensor) -> Tensor:
    """Returns `[batch, 1, queries, keys]`, True for future keys and those of other documents.

    `positions` is `[queries]`, and has each query's index among the keys.
    """
    numbers = [torch.tensor(each, device="cpu") for each in lengths]
    document = to_device(torch.stack(list(map(torch.repeat_interleave, numbers))), positions.device)
    future = torch.arange(document.size(1), device=positions.device) > positions[:, None]
    return (future | (document[:, positions, None] != document[:, None]))[:, None]


def with_longer_last(lengths: Lengths, tokens: int) -> Lengths:
    """Adds `tokens` to the last document of each sample."""
    return tuple((*sample[:-1], sample[-1] + tokens) for sample in lengths)


class DocumentMask(Tensor):
    """A lazy tensor that builds the matrix of `hidden_keys` only when code reads or edits it.

    A program can thus use the data loader's mask as usual, and one that only passes it to attention
    never builds it. A single sample has no batch dimension.

    Copies keep this class even after a read, since only one rank may have read it.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    lengths: Lengths
    #: The queries' positions. Context parallelism leaves a rank some of them.
    spans: tuple[range, ...]
    #: The matrix, once it exists. Aliases share the list.
    _built: list[Tensor]

    @staticmethod
    def __new__(
        cls: type[DocumentMask],
        lengths: Lengths,
        device: torch.device | str = "cpu",
        spans: tuple[range, ...] | None = None,
        is_batch: bool = True,
    ) -> DocumentMask:
        keys = sum(lengths[0])
        spans = spans or (range(keys),)
        shape = (len(lengths), 1, sum(map(len, spans)), keys)[0 if is_batch else 1 :]
        mask = Tensor._make_wrapper_subclass(
            cls, shape, dtype=torch.bool, device=torch.device(device)
        )
        mask.lengths, mask.spans, mask._built = lengths, spans, []
        return mask

    @staticmethod
    def is_unread(mask: object) -> TypeGuard[DocumentMask]:
        """Whether `mask` is a `DocumentMask` whose matrix has not been built."""
        return isinstance(mask, DocumentMask) and not mask._built

    def is_unedited(self) -> bool:
        return not self._built or torch.equal(self._built[0], self.like(self.device).matrix())

    def matrix(self) -> Tensor:
        if not self._built:
            runs = [torch.arange(each.start, each.stop, device=self.device) for each in self.spans]
            self._built.append(hidden_keys(self.lengths, torch.cat(runs)).view(self.shape))
        return self._built[0]

    def like(self, device: torch.device, spans: tuple[range, ...] | None = None) -> DocumentMask:
        """Returns a new, unread mask for the same documents."""
        return DocumentMask(self.lengths, device, spans or self.spans, self.dim() == 4)

    def with_matrix(self, matrix: Tensor) -> DocumentMask:
        self._built.append(matrix)
        return self

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Callable[..., Any], types: object, args: tuple = (), kwargs: Any = None
    ) -> Any:
        aten, first, kwargs = torch.ops.aten, args[0], kwargs or {}
        if function in (aten.detach.default, aten.alias.default):
            alias = first.like(first.device)
            alias._built = first._built
            return alias
        is_copy = function in (aten._to_copy.default, aten.clone.default)
        if is_copy and kwargs.get("dtype") in (None, torch.bool):
            copy = first.like(kwargs.get("device") or first.device)
            return copy.with_matrix(function(first.matrix(), **kwargs)) if first._built else copy
        args, kwargs = tree_map_only(cls, cls.matrix, (args, kwargs))
        return function(*args, **kwargs)

    def pin_memory(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.matrix().pin_memory(*args, **kwargs) if self._built else self

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self._built:
            return Tensor.detach, (self.matrix(),)
        return DocumentMask, (self.lengths, str(self.device), self.spans, self.dim() == 4)

    # These read a tensor's memory directly, and so bypass `__torch_dispatch__`.
    def numpy(self, *, force: bool = False) -> Any:
        return self.matrix().numpy(force=force)

    def tolist(self) -> Any:
        return self.matrix().tolist()

    def data_ptr(self) -> int:
        return self.matrix().data_ptr()

    def __deepcopy__(self, memo: dict) -> Tensor:
        return self.clone()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.matrix()) if self._built else f"DocumentMask({self.lengths})"


def share(
    masks: Sequence[object], samples: int, length: int, group: ProcessGroup
) -> list[DocumentMask] | None:
    """Broadcasts the first rank's masks as lengths. Returns None unless all of them are unread."""
    table = torch.zeros(len(masks), samples, length, dtype=torch.int32, device="cpu")
    for rows, mask in zip(table, masks, strict=True):
        if DocumentMask.is_unread(mask) and mask.shape == (samples, 1, length, length):
            for row, lengths in zip(rows, mask.lengths, strict=True):
                row[: len(lengths)] = torch.tensor(lengths, device="cpu")
    sent = table.pin_memory().cuda(non_blocking=True)
    if group.size() > 1:
        dist.broadcast(sent, dist.get_global_rank(group, 0), group)
    if group.rank() > 0:
        table = sent.cpu()
    if not table[:, 0, 0].all():
        return None
    return [
        DocumentMask(tuple(tuple(row[row > 0].tolist()) for row in rows), sent.device)
        for rows in table
    ]


def collate(samples: Sequence[Tensor], **_: object) -> Tensor:
    """Batches masks for torch's `default_collate`, which would otherwise build their matrices."""
    unread = [each for each in samples if DocumentMask.is_unread(each)]
    if len(unread) == len(samples) and {each.shape for each in unread} == {unread[0].shape[-3:]}:
        return DocumentMask(tuple(each.lengths[0] for each in unread), unread[0].device)
    return torch.stack(list(samples))


torch.utils.data._utils.collate.default_collate_fn_map[DocumentMask] = collate
