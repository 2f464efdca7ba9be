"""Compares values across ranks through their key-value store, which works where collectives hang.

A store outlives a restart of the job, and ranks count their restarts differently. So rank 0 opens
each round under a random key, and replies to each rank under a random key which that rank chose.
"""

from __future__ import annotations

import json
import time
import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any

from torch.distributed import Store

from mindspeed_tp.errors import UnsupportedError

_READ_TIMEOUT = timedelta(seconds=5)


def require_same(
    subject: str, facts: Mapping[str, object], store: Store, members: list[int], rank: int
) -> None:
    """Raises on all `members` (global ranks) unless they all pass the same `facts`."""
    combine = partial(_first_difference, subject)
    if result := agree(subject, {"rank": rank, "facts": facts}, combine, store, members, rank):
        raise UnsupportedError(result)


def agree(
    subject: str,
    finding: Any,
    combine: Callable[[list], Any],
    store: Store,
    members: list[int],
    rank: int,
) -> Any:
    """Calls `combine` on the first member with every member's `finding`. All return its result."""
    topic = f"mindspeed_tp/{subject}"
    reply_to = f"{topic}/{uuid.uuid4().hex}"
    message = json.dumps({"reply_to": reply_to, "finding": finding}, default=str)
    try:
        if rank == members[0]:
            return json.loads(_answer(topic, json.loads(message), combine, store, members[1:]))
        return json.loads(_ask(topic, message, reply_to, store, rank, len(members)))
    except RuntimeError as error:  # how stores time out
        raise UnsupportedError(
            f"Not all {len(members)} ranks came to compare their {subject}. Check that each is "
            "alive, and loads the same version of mindspeed-tp."
        ) from error


def _answer(
    topic: str, own: dict[str, Any], combine: Callable[[list], Any], store: Store, others: list[int]
) -> str:
    store.set(topic, own["reply_to"])
    messages = [json.loads(store.get(f"{own['reply_to']}/{rank}")) for rank in others]
    result = json.dumps(combine([message["finding"] for message in (own, *messages)]))
    for message in messages:
        store.set(message["reply_to"], result)
    with suppress(RuntimeError):  # The store may live in this process, which may be about to end.
        store.wait([f"{message['reply_to']}/read" for message in messages], _READ_TIMEOUT)
    return result


def _ask(topic: str, message: str, reply_to: str, store: Store, rank: int, ranks: int) -> str:
    timeout = store.timeout.total_seconds()  # type: ignore[attr-defined]
    deadline, joined = time.monotonic() + timeout, None
    while time.monotonic() < deadline:
        # Read the round first: once the next round opens, this round's replies are stored.
        current = store.get(topic).decode()
        if store.check([reply_to]):
            result = store.get(reply_to).decode()
            store.set(f"{reply_to}/read", "")
            return result
        if current != joined:
            store.set(f"{current}/{rank}", message)
            joined = current
        time.sleep(min(0.001 * ranks, 1.0))
    raise RuntimeError("timed out")


def _first_difference(subject: str, reports: list[dict[str, Any]]) -> str | None:
    first, facts = reports[0]["rank"], reports[0]["facts"]
    for report in reports[1:]:
        rank, others = report["rank"], report["facts"]
        differences = [
            f"{name} is {facts.get(name)} on rank {first} and {others.get(name)} on rank {rank}"
            for name in facts | others
            if facts.get(name) != others.get(name)
        ]
        if differences:
            return (
                f"The ranks disagree on their {subject}: {'; '.join(differences)}. "
                "Give them all the same installation, environment and flags."
            )
    return None
