"""GEMMs that overlap with their collectives.

Each is `activations @ weight`, or `[rows, ..., inner] @ [inner, outer]`. In a backward pass the
activations are the output's gradient.
"""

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


def start_gather(
    local: Tensor, group: ProcessGroup | None, rows: Split | None, keep: bool = False
) -> Pending:
    """Starts gathering the rows. Without `keep`, the result is valid until the next collective."""
    if group is None or rows is None:
        return Pending([], lambda: local)
    strategy = strategy_for(group, local)
    return strategy.gather(local, rows, group) if keep else strategy.peek(local, rows, group)


def gather_and_multiply(
    local: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    group: ProcessGroup | None,
    rows: Split | None,
    exchange: KVExchange | None = None,
    keep: bool = False,
    spare: int = 0,
) -> tuple[Tensor, Tensor]:
    """Returns the gathered rows and `gathered @ weight + bias`, multiplying own rows first.

    The result is followed by `spare` columns, which are left unwritten.

    gather:    |-- the other ranks' rows --|               |-- K/V to their readers --|
    GEMMs:     |-- own rows --|            |-- their K/V --|-- their other columns ---|
    """
    gathering, width = start_gather(local, group, rows, keep), weight.size(1)
    shape = [*local.shape[:-1], width + spare]
    wide = local.new_empty(shape if group is None or rows is None else [rows.total, *shape[1:]])
    result, remaining = wide[..., :width] if spare else wide, [slice(None)]
    if group is not None and rows is not None:
        own = rows.rows(group.rank())
        _write_gemm(result[own.start : own.stop], local, weight, bias, slice(None))
        remaining = _around(own, rows.total)
    whole = gathering.wait()

    def write(columns: slice) -> None:
        for part in remaining:
            _write_gemm(result[part], whole[part], weight, bias, columns)

    kv = exchange.columns if exchange else range(0)
    if kv:
        write(slice(kv.start, kv.stop))
    if exchange:
        exchange.send(result)
    for columns in _around(kv, width):
        write(columns)
    return whole, wide


def multiply_and_sum(
    activations: Tensor,
    weight: Tensor,
    group: ProcessGroup | None,
    rows: Split | None,
    exchange: KVExchange | None = None,
) -> Pending:
    """Starts summing `activations @ weight` with an all-reduce, or with `rows` a reduce-scatter.

    With `exchange`, `activations` is the QKV gradient, completed in place on the way:

    exchange:  |-- K/V gradients to owners --|
    GEMMs:     |-- the other columns --------|-- the K/V columns --|
    sum:                                                           |-- behind the caller's work
    """
    strategy = None if group is None else strategy_for(group, activations)
    shape = [*activations.shape[:-1], weight.size(1)]
    if isinstance(strategy, SharedMemory) and group and rows and not exchange:

        def write(out: Tensor, part: slice) -> None:
            _write_gemm(out, activations[part], weight, None, slice(None))

        return strategy.sum_in_place(write, activations.new_empty([0, *shape[1:]]), rows, group)
    if strategy and rows:
        shape[0] = strategy.buffer_rows(rows)
    summand = activations.new_empty(shape)
    flat = matrix(activations)  # [tokens, inner]
    out = matrix(summand if rows is None else summand[: rows.total])  # [tokens, outer]

    kv = exchange.columns if exchange else range(0)
    first, *others = _around(kv, len(weight))
    torch.mm(flat[:, first], weight[first], out=out)
    for columns in others:
        out.addmm_(flat[:, columns], weight[columns])
    if exchange:
        exchange.add_returned_gradient(activations)
    if kv:
        out.addmm_(flat[:, kv.start : kv.stop], weight[kv.start : kv.stop])

    if strategy and group and rows:
        return strategy.reduce_scatter(summand, rows, group)
    works = [] if group is None else [dist.all_reduce(summand, group=group, async_op=True)]
    return Pending(works, lambda: summand)


def _around(taken: range, size: int) -> list[slice]:
    """Returns the slices of `range(size)` that lie outside `taken`."""
    if not taken:
        return [slice(None)]
    return [slice(a, b) for a, b in ((0, taken.start), (taken.stop, size)) if a < b]


def _write_gemm(
    out: Tensor, activations: Tensor, weight: Tensor, bias: Tensor | None, columns: slice
) -> None:
    left, right, out = matrix(activations), weight[:, columns], matrix(out)[:, columns]
    if bias is None:
        torch.mm(left, right, out=out)
    else:
        torch.addmm(bias[columns], left, right, out=out)
