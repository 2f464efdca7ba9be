"""Attention load balancing: ranks with fewer heads compute a part of the others' attention.

Work is counted in pairs of a query and a key, and all heads' pairs are numbered end to end. Each
rank starts with the interval of its own heads, and a busy rank hands the beginning of it to less
busy ones. Every rank works out the same tasks, without communication.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import NamedTuple

from mindspeed_tp.layout.heads import HeadLayout
from mindspeed_tp.layout.queries import Document, Queries


class Cost(NamedTuple):
    """What load balancing costs, in the multiply-adds that a rank could have done meanwhile."""

    per_byte: int
    #: The latency of the exchanges, and the host's work for them and for the extra kernels.
    per_call: int
    #: What the first call with new lengths adds, for packed documents and for whole sequences:
    #: the plan, and the graphs that cuDNN builds.
    per_new_pack: int = 0
    per_new_length: int = 0

    def with_new_lengths(self, packed: bool, layers: int) -> Cost:
        """Returns the cost of a call whose lengths are new in each pass through `layers` layers."""
        once = self.per_new_pack if packed else self.per_new_length
        return Cost(self.per_byte, self.per_call + once // layers)


FREE = Cost(0, 0)
#: The default on each device, or None where nothing has been measured (docs/load-balancing.md).
COSTS = {"cpu": Cost(30, 30 * 10**6, 30 * 10**6, 10 * 10**6), "cuda": None, "npu": None}


def cost_on(device: str, setting: bool | tuple[int, ...] | None) -> Cost | None:
    """Returns the cost to assume, or None never to balance. `setting` is the user's."""
    if isinstance(setting, tuple):
        return Cost(*setting)
    if setting is None:
        return COSTS[device]
    return FREE if setting else None


class Call(NamedTuple):
    """The sizes of one call of core attention."""

    layout: HeadLayout
    #: Each rank's multiply-adds for a token in the linears around core attention.
    projections: tuple[int, ...]
    queries: Queries
    batch: int
    key_size: int
    value_size: int
    element_size: int

    @property
    def per_pair(self) -> int:
        """The multiply-adds of the score and of the weighted value."""
        return self.batch * (self.key_size + self.value_size)

    def projection_loads(self) -> list[int]:
        return [each * self.queries.rows * self.batch for each in self.projections]


class Task(NamedTuple):
    """Some rows of some heads. `holder` has their inputs, and `worker` computes them."""

    holder: int
    worker: int
    heads: range
    rows: range
    #: The keys that the rows see, and their documents among those.
    keys: range
    documents: tuple[Document, ...]


@lru_cache(maxsize=256)
def tasks_for(call: Call, balancing_cost: Cost | None) -> tuple[Task, ...] | None:
    """Divides all of the call's work into tasks. Returns None if balancing would not pay."""
    if balancing_cost is None or not call.layout.may_balance or not call.queries.pairs:
        return None
    unbalanced = loads(call, None)
    all_pairs = call.layout.heads.total * call.queries.pairs
    mean = (sum(call.projection_loads()) + all_pairs * call.per_pair) / len(unbalanced)
    if max(unbalanced) - mean < balancing_cost.per_call:
        return None
    tasks = tuple(task for interval in _intervals(call) for task in _tasks_in(call, *interval))
    gain = max(unbalanced) - max(loads(call, tasks))
    cost = balancing_cost.per_call + balancing_cost.per_byte * max(bytes_moved(call, tasks))
    return tasks if gain > cost or (balancing_cost == FREE and call.layout.splits_heads) else None


def loads(call: Call, tasks: tuple[Task, ...] | None) -> list[int]:
    """Returns each rank's multiply-adds, including the linears around attention."""
    queries, pairs = call.queries, [0] * len(call.projections)
    if tasks is None:
        pairs = [len(heads) * queries.pairs for heads in call.layout.heads_by_rank]
    for task in tasks or ():
        per_head = queries.pairs_before(task.rows.stop) - queries.pairs_before(task.rows.start)
        pairs[task.worker] += len(task.heads) * per_head
    return [load + pairs[r] * call.per_pair for r, load in enumerate(call.projection_loads())]


class Delivery(NamedTuple):
    """The part of a task's output that one rank's projection takes."""

    task: Task
    receiver: int
    #: The features that it takes, numbered across all heads.
    features: range


@lru_cache(maxsize=256)
def deliveries(call: Call, tasks: tuple[Task, ...]) -> tuple[Delivery, ...]:
    columns, found = call.layout.features(call.value_size), []
    for task in tasks:
        first, stop = task.heads.start * call.value_size, task.heads.stop * call.value_size
        for rank in call.layout.head_group_of(task.holder):
            own = columns.rows(rank)
            found.append(Delivery(task, rank, range(max(first, own.start), min(stop, own.stop))))
    return tuple(found)


def bytes_moved(call: Call, tasks: tuple[Task, ...] | None) -> list[int]:
    """Returns the bytes that each rank sends and receives forward. Backward moves as many."""
    messages = [
        (each.task.worker, each.receiver, len(each.task.rows) * len(each.features))
        for each in deliveries(call, tasks or ())
    ]
    for task in tasks or ():
        pairs = len(task.keys) * len(call.layout.groups_of(task.heads))
        queries = len(task.rows) * len(task.heads) * call.key_size
        messages.append((task.holder, task.worker, queries + pairs * (call.per_pair // call.batch)))
    moved = [0] * len(call.projections)
    for sender, receiver, elements in messages:
        if sender != receiver:
            moved[sender] += elements * call.batch * call.element_size
            moved[receiver] += elements * call.batch * call.element_size
    return moved


def _intervals(call: Call) -> Iterator[tuple[int, int, int, int]]:
    """Yields `(holder, worker, start, stop)`: who has and who computes each interval of pairs."""
    own = [_own_interval(call, rank) for rank in range(len(call.projections))]
    linears = [each // call.per_pair for each in call.projection_loads()]
    busy = [each + part.stop - part.start for each, part in zip(linears, own, strict=True)]

    def capacity_below(level: int) -> list[int]:
        # A moved task starts after its holder's QKV GEMM, and must end before its projection.
        return [max(min(level - each, level - max(linears)), 0) for each in busy]

    def is_reachable(level: int) -> bool:
        return sum(max(each - level, 0) for each in busy) <= sum(capacity_below(level))

    level = lowest(is_reachable, max(busy))
    capacity = capacity_below(level)
    for holder, interval in enumerate(own):
        start, kept_from = interval.start, interval.start + max(busy[holder] - level, 0)
        for worker in range(len(own)):
            if amount := min(capacity[worker], kept_from - start):
                holds_it = worker in call.layout.head_group_of(holder)
                yield worker if holds_it else holder, worker, start, start + amount
                start, capacity[worker] = start + amount, capacity[worker] - amount
        yield holder, holder, start, interval.stop


def lowest(suffices: Callable[[int], bool], enough: int) -> int:
    """Finds the lowest number that suffices. `bisect` would overflow above 2**63."""
    low = 0
    while low < enough:
        middle = (low + enough) // 2
        low, enough = (low, middle) if suffices(middle) else (middle + 1, enough)
    return low


def _own_interval(call: Call, rank: int) -> range:
    """Returns the pairs that `rank` starts with. A head group divides its head's equally."""
    heads, head_group = call.layout.heads_by_rank[rank], call.layout.head_group_of(rank)
    first, count = heads.start * call.queries.pairs, len(heads) * call.queries.pairs
    index, size = head_group.index(rank), len(head_group)
    return range(first + count * index // size, first + count * (index + 1) // size)


def _tasks_in(call: Call, holder: int, worker: int, start: int, stop: int) -> Iterator[Task]:
    """Yields an interval's tasks: the end of one head, whole heads, and the start of another."""
    queries = call.queries
    (first, before_start), (last, before_stop) = (divmod(at, queries.pairs) for at in (start, stop))
    first_row, last_row = queries.rows_within(before_start), queries.rows_within(before_stop)
    if first == last:
        parts = [(range(first, first + 1), range(first_row, last_row))]
    else:
        whole = range(first + 1 if first_row else first, last)
        parts = [
            (range(first, whole.start), range(first_row, queries.rows)),
            (whole, range(queries.rows)),
            (range(last, last + 1), range(last_row)),
        ]
    for heads, rows in parts:
        if heads and rows:
            yield Task(holder, worker, heads, rows, *queries.part(rows))
