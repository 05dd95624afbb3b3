"""Making sure that every process sees the store that the leader writes.

One path can name another disk on each host, with an older run on it. And a network file
system shows one host's changes to the others only after a while.
"""

import contextlib
import json
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ..places import Place
from ..serialise.archive import DamagedError
from ..team import Team

if TYPE_CHECKING:
    from ..store import Store

_POLL_SECONDS = 0.5


def require_same_place(team: Team, place: Place, token: str) -> None:
    """Raise on all unless each sees the claim that gave the leader its `token`."""
    if team.alone:
        return
    token, name = json.loads(team.share(json.dumps([token, str(place)]).encode())[0])
    # Another name may be another mount of it, but is more likely a mistake.
    lag = place.lag_seconds if name == str(place) else 0
    with team.together():
        if not any(place.shows(token) for _ in _attempts(lag)):
            raise ValueError(
                "`store` must be one place that every process can read, but what this "
                f"one has at {place} is not what the first has at {name}. "
                "Give all the same folder on a shared file system, or the same bucket."
            )


def open_store(team: Team, place: Place) -> "Store":
    """The store as the leader last committed it. It must still hold the lock."""
    from ..store import Store

    store = None
    with team.together():
        if team.leads:
            store = Store.open(place)
    state = team.share(store.state.encode() if store else b"")[0].decode()
    with team.together():
        return store or _await(place, state)


def _await(place: Place, state: str) -> "Store":
    from ..store import Store

    for _ in _attempts(place.lag_seconds):
        with contextlib.suppress(FileNotFoundError, DamagedError):
            if (store := Store.open(place)).state == state:
                return store
    raise OSError(
        f"The run is recorded at {place}, but this process still sees an earlier state "
        "of that store. Repeat the call, or use `open_run`, once it has caught up."
    )


def _attempts(seconds: float) -> Iterator[None]:
    deadline = time.monotonic() + seconds
    yield
    while time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
        yield
