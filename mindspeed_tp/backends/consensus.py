"""Lets ranks compare notes through their key-value store, which works where collectives hang.

A store outlives a restart of the job, and ranks count their restarts differently. So rank 0 opens
each round under a random name, and answers each rank under a random name that the rank chose.
"""

from __future__ import annotations

import json
import time
import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import timedelta
from typing import Any

from torch.distributed import Store

from mindspeed_tp.errors import UnsupportedError

_LINGER = timedelta(seconds=5)


def require_same(
    subject: str, facts: Mapping[str, object], store: Store, members: list[int], rank: int
) -> None:
    """Raises on all `members`, given by their global ranks, unless their facts are equal."""

    def judge(notes: list[dict[str, Any]]) -> str | None:
        return next(filter(None, (_difference(subject, notes[0], each) for each in notes)), None)

    if verdict := settle(subject, {"rank": rank, "facts": facts}, judge, store, members, rank):
        raise UnsupportedError(verdict)


def settle(
    subject: str,
    finding: Any,
    judge: Callable[[list], Any],
    store: Store,
    members: list[int],
    rank: int,
) -> Any:
    """The first member calls `judge` with all members' findings, and all get its verdict."""
    topic = f"mindspeed_tp/{subject}"
    reply_to = f"{topic}/{uuid.uuid4().hex}"
    note = json.dumps({"reply_to": reply_to, "finding": finding}, default=str)
    try:
        if rank == members[0]:
            return json.loads(_answer(topic, json.loads(note), judge, store, members[1:]))
        return json.loads(_ask(topic, note, reply_to, store, rank, len(members)))
    except RuntimeError as error:  # how stores time out
        raise UnsupportedError(
            f"Not all {len(members)} ranks came to compare their {subject}. Check that each is "
            "alive, and loads the same version of mindspeed-tp."
        ) from error


def _answer(
    topic: str, own: dict[str, Any], judge: Callable[[list], Any], store: Store, others: list[int]
) -> str:
    store.set(topic, own["reply_to"])
    notes = [json.loads(store.get(f"{own['reply_to']}/{rank}")) for rank in others]
    verdict = json.dumps(judge([note["finding"] for note in (own, *notes)]))
    for note in notes:
        store.set(note["reply_to"], verdict)
    with suppress(RuntimeError):  # The store may live in this process, which may be about to end.
        store.wait([f"{note['reply_to']}/read" for note in notes], _LINGER)
    return verdict


def _ask(topic: str, note: str, reply_to: str, store: Store, rank: int, ranks: int) -> str:
    patience = store.timeout.total_seconds()  # type: ignore[attr-defined]
    deadline, joined = time.monotonic() + patience, None
    while time.monotonic() < deadline:
        # In this order: by the time a next round opens, this one's answers are there.
        current = store.get(topic).decode()
        if store.check([reply_to]):
            verdict = store.get(reply_to).decode()
            store.set(f"{reply_to}/read", "")
            return verdict
        if current != joined:
            store.set(f"{current}/{rank}", note)
            joined = current
        time.sleep(min(0.001 * ranks, 1.0))
    raise RuntimeError("timed out")


def _difference(subject: str, one: dict[str, Any], other: dict[str, Any]) -> str | None:
    facts, others = one["facts"], other["facts"]
    differences = [
        f"{name} is {facts.get(name)} on rank {one['rank']} and {others.get(name)} on rank "
        f"{other['rank']}"
        for name in facts | others
        if facts.get(name) != others.get(name)
    ]
    if not differences:
        return None
    return (
        f"The ranks disagree on their {subject}: {'; '.join(differences)}. "
        "Give them all the same installation, environment and flags."
    )
