"""Lets state that belongs to a run travel in its engine's state dict."""

from collections.abc import Callable, Mapping
from typing import Any

from trackhub.engine.engine import Engine
from trackhub.engine.events import Events


class _Carrier:
    """Stands in for one engine's `state_dict` and `load_state_dict`."""

    def __init__(self, engine: Engine) -> None:
        self.parts: dict[str, tuple[Callable[[], dict[str, Any]], Callable[[Any], None]]] = {}
        self.unclaimed: dict[str, Any] = {}
        self._save_engine, self._load_engine = engine.state_dict, engine.load_state_dict
        vars(engine).update(_carrier=self, state_dict=self.state_dict, load_state_dict=self.load_state_dict)
        engine.add_event_observer(Events.STARTED, lambda: self.unclaimed.clear())

    def state_dict(self) -> dict[str, Any]:
        state = self._save_engine()
        state.update({key: extra for key, (save, _) in self.parts.items() if (extra := save())})
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._load_engine(state_dict)
        self.unclaimed = dict(state_dict)
        for key, (_, load) in self.parts.items():
            load(self.unclaimed.pop(key, {}))


def carry(engine: Engine, key: str, save: Callable[[], dict[str, Any]], load: Callable[[Any], None]) -> None:
    """Add `save()` to the engine's state dict unless it is empty, and hand it to `load` after the engine has loaded.

    Unlike with `state_dict_user_keys`, a checkpoint without the key still loads: `load` then gets an empty dict.
    If the engine carries something else and has loaded the key since it last started, `load` gets it at once.
    """
    carrier = vars(engine).get("_carrier") or _Carrier(engine)
    carrier.parts[key] = save, load
    if key in carrier.unclaimed:
        load(carrier.unclaimed.pop(key))
