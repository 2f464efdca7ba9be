"""Lets ranks compare notes through their key-value store, which works where collectives hang."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Mapping
from contextlib import suppress

from torch.distributed import DistError, Store

from mindspeed_tp.errors import UnsupportedError

_AGREED = "agreed"
_LINGER = 5.0


def require_same(
    subject: str, facts: Mapping[str, object], store: Store, ranks: int, rank: int
) -> None:
    """Raises on all `ranks` unless their facts are equal. Each makes a fixed number of requests."""
    # A store outlives a restart, and a job may ask the same question many times.
    topic = f"mindspeed_tp/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{subject}"
    key = f"{topic}/{(store.add(topic, 1) - 1) // ranks}"
    own = json.dumps([rank, facts], default=str)
    first = store.compare_set(f"{key}/first", "", own).decode()
    if difference := _difference(subject, json.loads(first), json.loads(own)):
        store.compare_set(f"{key}/verdict", "", difference)
    if store.add(f"{key}/arrived", 1) == ranks:
        store.compare_set(f"{key}/verdict", "", _AGREED)
    try:
        verdict = store.get(f"{key}/verdict").decode()
    except DistError as error:
        raise UnsupportedError(
            f"Not all {ranks} ranks came to compare their {subject}. Check that each is alive, "
            "and loads the same version of mindspeed-tp."
        ) from error
    if verdict != _AGREED:
        _linger(store, f"{key}/left", ranks)
        raise UnsupportedError(verdict)


def _difference(subject: str, *notes: tuple[int, dict[str, object]]) -> str | None:
    (one, facts), (other, others) = sorted(notes, key=lambda note: note[0])
    differences = [
        f"{name} is {facts.get(name)} on rank {one} and {others.get(name)} on rank {other}"
        for name in facts | others
        if facts.get(name) != others.get(name)
    ]
    if not differences:
        return None
    return (
        f"The ranks disagree on their {subject}: {'; '.join(differences)}. "
        "Give them all the same installation, environment and flags."
    )


def _linger(store: Store, key: str, ranks: int) -> None:
    """The store may live in this process, and the others have yet to read the verdict."""
    deadline = time.monotonic() + _LINGER
    with suppress(DistError):
        left = store.add(key, 1)
        while left < ranks and time.monotonic() < deadline:
            time.sleep(0.05)
            left = store.add(key, 0)
