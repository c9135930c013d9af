"""A file that is one object's state dict, and yet holds the trainer's state too.

That state is an attribute of the dict, as a module's `_metadata` is, so the file loads straight into the object.
"""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

_ATTRIBUTE = "_trackhub"


def as_state_of(name: str, states: Mapping[str, Any]) -> Any:
    """Return the state dict with this name, carrying the others."""
    content = OrderedDict(states[name])
    vars(content).update(getattr(states[name], "__dict__", {}))
    others = {key: state for key, state in states.items() if key != name}
    setattr(content, _ATTRIBUTE, {"name": name, "others": others})
    return content


def by_name(content: Any) -> Any:
    """Undo `as_state_of`. Any other content is returned as it is."""
    carried = getattr(content, _ATTRIBUTE, None)
    return content if carried is None else {carried["name"]: content, **carried["others"]}
