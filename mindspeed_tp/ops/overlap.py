"""Matrix products around a collective, ordered so that it travels while they run."""

from __future__ import annotations

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from mindspeed_tp.collectives.kv_exchange import KVExchange
from mindspeed_tp.collectives.strategies import SharedMemory, strategy_for
from mindspeed_tp.collectives.transfers import Pending
from mindspeed_tp.layout import Split


def matrix(tensor: Tensor) -> Tensor:
    return tensor[None] if tensor.dim() == 1 else tensor.flatten(0, -2)


def start_gather(local: Tensor, group: ProcessGroup | None, rows: Split | None) -> Pending:
    if group is None or rows is None:
        return Pending([], lambda: local)
    return strategy_for(group, local).gather(local, rows, group)


def gather_and_multiply(
    local: Tensor,
    right: Tensor,
    bias: Tensor | None,
    group: ProcessGroup | None,
    rows: Split | None,
    exchange: KVExchange | None = None,
) -> tuple[Tensor, Tensor]:
    """The gathered rows, and `rows @ right + bias`. This rank's own rows go first."""
    gathering, width = start_gather(local, group, rows), right.size(1)
    shape = [*local.shape[:-1], width]
    if group is None or rows is None:
        result, remaining = local.new_empty(shape), [slice(None)]
    else:
        result, own = local.new_empty([rows.total, *shape[1:]]), rows.rows(group.rank())
        _write_product(result[own.start : own.stop], local, right, bias, slice(None))
        remaining = _around(own, rows.total)
    whole = gathering.wait()

    def write(columns: slice) -> None:
        for part in remaining:
            _write_product(result[part], whole[part], right, bias, columns)

    shared = exchange.columns if exchange else range(0)
    if shared:
        write(slice(shared.start, shared.stop))
    if exchange:
        exchange.send(result)
    for columns in _around(shared, width):
        write(columns)
    return whole, result


def multiply_and_sum(
    left: Tensor,
    right: Tensor,
    group: ProcessGroup | None,
    rows: Split | None,
    exchange: KVExchange | None = None,
) -> Pending:
    """Starts summing `left @ right` over the group: for all, or each rank for its `rows`.

    With `exchange`, `left` is the QKV gradient, which is completed in place on the way.
    """
    strategy = None if group is None else strategy_for(group, left)
    if isinstance(strategy, SharedMemory) and group and rows and not exchange:
        return _multiply_own_rows_last(left, right, strategy, group, rows)
    shape = [*left.shape[:-1], right.size(1)]
    if strategy and rows:
        shape[0] = strategy.buffer_rows(rows)
    term = left.new_empty(shape)
    out = matrix(term if rows is None else term[: rows.total])

    shared = exchange.columns if exchange else range(0)
    first, *others = _around(shared, len(right))
    torch.mm(matrix(left)[:, first], right[first], out=out)
    for columns in others:
        out.addmm_(matrix(left)[:, columns], right[columns])
    if exchange:
        exchange.add_returned_gradient(left)
    if shared:
        out.addmm_(matrix(left)[:, shared.start : shared.stop], right[shared.start : shared.stop])

    if strategy and group and rows:
        return strategy.reduce_scatter(term, rows, group)
    works = [] if group is None else [dist.all_reduce(term, group=group, async_op=True)]
    return Pending(works, lambda: term)


def _multiply_own_rows_last(
    left: Tensor, right: Tensor, strategy: SharedMemory, group: ProcessGroup, rows: Split
) -> Pending:
    term, own = left.new_empty([*left.shape[:-1], right.size(1)]), rows.rows(group.rank())

    def write(part: slice) -> None:
        _write_product(term[part], left[part], right, None, slice(None))

    for part in _around(own, rows.total):
        write(part)
    return strategy.reduce_scatter(term, rows, group, lambda: write(slice(own.start, own.stop)))


def _around(taken: range, size: int) -> list[slice]:
    """What is left of `size` positions."""
    if not taken:
        return [slice(None)]
    return [slice(a, b) for a, b in ((0, taken.start), (taken.stop, size)) if a < b]


def _write_product(
    out: Tensor, left: Tensor, right: Tensor, bias: Tensor | None, columns: slice
) -> None:
    if bias is None:
        torch.mm(matrix(left), right[:, columns], out=matrix(out)[:, columns])
    else:
        torch.addmm(bias[columns], matrix(left), right[:, columns], out=matrix(out)[:, columns])
