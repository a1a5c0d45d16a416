"""The one table of legal transitions between a backend's states."""

from serving.schemas import State

TRANSITIONS: dict[State, set[State]] = {
    # A lazy backend starts without workers.
    State.INITIALIZED: {State.LOADING, State.CLEANED, State.ERROR, State.EXITING},
    # A failed load goes back to the old workers or to sleep, or loads the old version again.
    State.LOADING: {State.LOADED, State.RUNNING, State.CLEANED, State.LOADING, State.ERROR, State.EXITING},
    State.LOADED: {State.RUNNING, State.CLEANING},
    # Running and Cleaned follow themselves when settings change without new workers.
    State.RUNNING: {State.LOADING, State.CLEANING, State.RUNNING, State.ERROR, State.EXITING},
    State.CLEANING: {State.CLEANED},
    State.CLEANED: {State.RUNNING, State.LOADING, State.CLEANED, State.EXITING},
    State.ERROR: {State.LOADING, State.EXITING},
    State.EXITING: {State.EXITED},
    State.EXITED: set(),
}


def advance(current: State, following: State) -> State:
    if following not in TRANSITIONS[current]:
        raise RuntimeError(f"a backend cannot go from {current} to {following}")
    return following
