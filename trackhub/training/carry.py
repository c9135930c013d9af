"""Lets state that belongs to a run travel in its engine's state dict."""

from collections.abc import Callable, Mapping
from typing import Any

from trackhub.engine.engine import Engine


def carry(engine: Engine, key: str, save: Callable[[], dict[str, Any]], load: Callable[[Any], None]) -> None:
    """Add `save()` to the engine's state dict unless it is empty, and hand it to `load` after the engine has loaded.

    Unlike with `state_dict_user_keys`, a checkpoint without the key still loads: `load` then gets an empty dict.
    """
    save_engine, load_engine = engine.state_dict, engine.load_state_dict

    def state_dict() -> dict[str, Any]:
        state = save_engine()
        if extra := save():
            state[key] = extra
        return state

    def load_state_dict(state_dict: Mapping[str, Any]) -> None:
        load_engine(state_dict)
        load(state_dict.get(key, {}))

    vars(engine).update(state_dict=state_dict, load_state_dict=load_state_dict)
