"""Works out which keys each query of an attention call sees, and so how much work it is."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

#: How many keys a query sees before and after its own. A negative number sets no limit.
Window = tuple[int, int]
Spans = tuple[range, ...]


class Document(NamedTuple):
    """One document of a sequence. With context parallelism, a rank has only some of its queries."""

    keys: range
    #: Where the queries lie among those keys.
    spans: Spans
    #: The rows of padding after the queries.
    padding: int = 0

    @property
    def queries(self) -> int:
        return sum(map(len, self.spans))

    @property
    def rows(self) -> int:
        return self.queries + self.padding

    def moved(self, keys: int) -> Document:
        return self._replace(keys=shifted(self.keys, keys))


def shifted(run: range, by: int) -> range:
    return range(run.start + by, run.stop + by)


def overlap(one: range, other: range) -> range:
    return range(max(one.start, other.start), min(one.stop, other.stop))


def within(spans: Spans, part: range) -> Spans:
    """Returns the positions of `spans` that lie in `part`, counted from its start."""
    overlaps = (overlap(span, part) for span in spans)
    return tuple(shifted(each, -part.start) for each in overlaps if each)


def of_batch(lengths: Sequence[Sequence[int]], spans: Spans) -> tuple[Document, ...]:
    """Returns the documents of a batch laid end to end. Each sample's queries lie at `spans`."""
    documents = []
    for sample, own_lengths in enumerate(lengths):
        offset = sample * sum(own_lengths)
        for start, stop in pairwise([0, *accumulate(own_lengths)]):
            if own := within(spans, range(start, stop)):
                documents.append(Document(range(offset + start, offset + stop), own))
    return tuple(documents)


@dataclass(frozen=True)
class Queries:
    """The query rows of one head. Work is counted in pairs of a query and a key that it sees."""

    documents: tuple[Document, ...]
    reach: Window

    @cached_property
    def _first_rows(self) -> list[int]:
        return list(accumulate((each.rows for each in self.documents), initial=0))

    @cached_property
    def _first_pairs(self) -> list[int]:
        pairs = (self._pairs_in(each, each.spans) for each in self.documents)
        return list(accumulate(pairs, initial=0))

    @property
    def rows(self) -> int:
        return self._first_rows[-1]

    @property
    def pairs(self) -> int:
        return self._first_pairs[-1]

    def pairs_before(self, row: int) -> int:
        if row >= self.rows:
            return self.pairs
        index = bisect_right(self._first_rows, row) - 1
        document = self.documents[index]
        spans = _taken(document.spans, range(row - self._first_rows[index]))
        return self._first_pairs[index] + self._pairs_in(document, spans)

    def rows_within(self, pairs: int) -> int:
        """Returns how many leading rows have at most `pairs` pairs, padding rows included."""
        return pairs and bisect_right(range(self.rows + 1), pairs, key=self.pairs_before) - 1

    def part(self, rows: range) -> tuple[range, tuple[Document, ...]]:
        """Returns the keys that `rows` see, and the rows' documents relative to those keys."""
        (before, after), found = self.reach, []
        for document, first in zip(self.documents, self._first_rows, strict=False):
            if not (own := overlap(shifted(rows, -first), range(document.rows))):
                continue
            spans = _taken(document.spans, own)
            start = max(spans[0].start - before, 0) if spans and before >= 0 else 0
            stop = spans[-1].stop + after if spans and after >= 0 else None
            spans = tuple(shifted(span, -start) for span in spans)
            padding = len(own) - sum(map(len, spans))
            found.append(Document(document.keys[start:stop], spans, padding))
        keys = range(found[0].keys.start, found[-1].keys.stop)
        return keys, tuple(each.moved(-keys.start) for each in found)

    def _pairs_in(self, document: Document, spans: Spans) -> int:
        (before, after), keys, pairs = self.reach, len(document.keys), 0
        for span in spans:
            pairs += keys * len(span)
            if before >= 0:  # The query at p misses the first p - before keys.
                pairs -= _sum_of_positive(shifted(span, -before))
            if after >= 0:  # It misses the last keys - 1 - after - p.
                last = keys - after
                pairs -= _sum_of_positive(range(last - span.stop, last - span.start))
        return pairs


def _taken(spans: Spans, rows: range) -> Spans:
    """Returns the positions of the queries numbered `rows`, counting through all spans."""
    firsts = accumulate(map(len, spans), initial=0)
    parts = (
        overlap(span, shifted(rows, span.start - first))
        for span, first in zip(spans, firsts, strict=False)
    )
    return tuple(filter(None, parts))


def _sum_of_positive(numbers: range) -> int:
    positive = range(max(numbers.start, 0), numbers.stop)
    return len(positive) * (positive.start + positive.stop - 1) // 2
