"""Runs one rank's part of a plan for attention load balancing.

inputs:   |-- to their workers --|
kernels:  |-- some own tasks ----|-- received tasks --|-- the other own tasks --|
outputs:                                              |-- to their owners ------|
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from mindspeed_tp.collectives.messages import Messages
from mindspeed_tp.layout.load_balancing import Call, Delivery, Task, deliveries
from mindspeed_tp.layout.queries import shifted
from mindspeed_tp.ops.parts import Region, joined, parts_of

#: Maps a task and its query, key, value and optional sinks to `[rows, batch, heads x size]`.
Attend = Callable[..., Tensor]


def attend_together(
    call: Call, tasks: tuple[Task, ...], group: ProcessGroup, held: Sequence[Tensor], attend: Attend
) -> Tensor:
    """Runs this rank's tasks, and returns its projection's input as `[rows, batch, features]`.

    `held` has the query, key, value and optionally the sinks of this rank's heads, in one dtype.
    """
    rank, routes = group.rank(), deliveries(call, tasks)
    of_own_heads = [task for task in tasks if task.holder == rank]
    received = [task for task in tasks if task.worker == rank != task.holder]
    early, late = _early_and_late(
        [task for task in of_own_heads if task.worker == rank], call, rank
    )
    inputs = _inputs(call, rank, of_own_heads, held)
    outputs: dict[Delivery, Tensor] = {}

    def compute(task: Task, tensors: Sequence[Tensor]) -> None:
        own_routes = [route for route in routes if route.task == task]
        first = task.heads.start * call.value_size
        regions = [(None, None, shifted(route.features, -first)) for route in own_routes]
        outputs.update(zip(own_routes, parts_of(attend(task, *tensors), regions), strict=True))

    count = len(held)
    expected = [(task.holder, shape) for task in received for shape in _shapes(call, task)[:count]]
    sending = Messages(group, expected)
    sent = [(t.worker, tensor) for t in of_own_heads if t.worker != rank for tensor in inputs[t]]
    link = sending.send(sent, *held)
    if not of_own_heads:  # Keep `held` in the graph: DDP waits for the Q and K norms' gradients.
        link = torch.cat([link, *(each[:0].flatten() for each in held)])
    for task in early:
        compute(task, inputs[task])
    link, arrived = sending.receive(link)
    for index, task in enumerate(received):
        compute(task, arrived[index * count : (index + 1) * count])

    awaited = [route for route in routes if route.receiver == rank != route.task.worker]
    expected = [(r.task.worker, (len(r.task.rows), call.batch, len(r.features))) for r in awaited]
    returning = Messages(group, expected)
    leaving = [route for route in routes if route.task.worker == rank != route.receiver]
    link = returning.send([(route.receiver, outputs.pop(route)) for route in leaving], link)
    for task in late:
        compute(task, inputs[task])
    link, arrived = returning.receive(link)
    outputs.update(zip(awaited, arrived, strict=True))

    own = call.layout.features(call.value_size).rows(rank)
    parts: list[tuple[Region, Tensor]] = [
        ((route.task.rows, None, shifted(route.features, -own.start)), tensor)
        for route, tensor in outputs.items()
    ]
    return joined((call.queries.rows, call.batch, len(own)), parts, link)


def _early_and_late(own: list[Task], call: Call, rank: int) -> tuple[list[Task], list[Task]]:
    """Splits own tasks into those that overlap the inputs' transfer and the outputs' transfer."""
    if len(call.layout.head_group_of(rank)) > 1:  # Others wait for their outputs too.
        return own, []
    return own[: len(own) // 2], own[len(own) // 2 :]


def _inputs(
    call: Call, rank: int, tasks: list[Task], held: Sequence[Tensor]
) -> dict[Task, tuple[Tensor, ...]]:
    own_heads = call.layout.heads_by_rank[rank]
    first_group = call.layout.groups_of(own_heads).start
    heads = [shifted(task.heads, -own_heads.start) for task in tasks]
    of_queries = [(task.rows, None, run) for task, run in zip(tasks, heads, strict=True)]
    of_keys = [(t.keys, None, shifted(call.layout.groups_of(t.heads), -first_group)) for t in tasks]
    regions: list[Sequence[Region]] = [of_queries, of_keys, of_keys, [(run,) for run in heads]]
    by_tensor = list(map(parts_of, held, regions))
    return dict(zip(tasks, zip(*by_tensor, strict=True), strict=True))


def _shapes(call: Call, task: Task) -> list[tuple[int, ...]]:
    """Returns the shapes of a task's query, key, value and sinks."""
    heads = len(task.heads)
    keys = (len(task.keys), call.batch, len(call.layout.groups_of(task.heads)))
    query = (len(task.rows), call.batch, heads, call.key_size)
    return [query, (*keys, call.key_size), (*keys, call.value_size), (heads,)]
