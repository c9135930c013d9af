"""Picking a built-in by name, and calling a factory with the arguments that it asks for."""

import copy
import inspect
from collections.abc import Collection, Mapping
from typing import Any

from trackhub.experiment.imports import Factory
from trackhub.options.arguments import as_declared
from trackhub.options.checks import CheckedOptions
from trackhub.options.conversion import NotUnderstood
from trackhub.options.options import options_of
from trackhub.options.schema import names_in
from trackhub.support.suggestions import SURELY_A_SLIP, hint, nearest

_SLIP_EVEN_IF_ANY_KEY_GOES = SURELY_A_SLIP + 0.05


def built_in(options: CheckedOptions, section: str, choices: Mapping[str, Factory], suffix: str = "") -> Factory:
    """Return the choice that a section's `name` picks. Case, underscores and the `suffix` make no difference."""

    def simplified(name: str) -> str:
        return name.lower().replace("_", "").removesuffix(suffix)

    name = options.get(f"{section}.name")
    if not name:
        raise options.mistake(section, "give the `name` of a built-in, or the `import` of your own factory")
    full_names = {simplified(choice): choice for choice in choices}
    if simplified(name) in full_names:
        return choices[full_names[simplified(name)]]
    match = nearest(simplified(name), full_names)
    advice = hint(full_names[match] if match else name, choices)
    raise options.mistake(f"{section}.name", f"there is no built-in {name!r}{advice}")


class BoundFactory:
    """A factory with the keys of its section checked against its signature, and bound as its arguments.

    `offered` are the objects that the caller will pass, by keyword. The factory gets those of them that it names, and
    `options` likewise. `taken` are keys of the section that the caller reads itself. The section "" has no keys.
    """

    def __init__(
        self,
        factory: Factory,
        options: CheckedOptions,
        section: str,
        offered: Collection[str] = (),
        taken: Collection[str] = (),
    ) -> None:
        self._factory = factory
        self._name = getattr(factory, "__name__", "the factory")
        self._options = options
        self._section = section
        self._given: dict[str, Any] = copy.deepcopy(options.get(section) or {}) if section else {}
        self._supplied = ["options", *offered]
        self._our_keys = {*names_in(section), *taken}
        signature = inspect.signature(factory).parameters.values()
        self._takes_any = any(item.kind is item.VAR_KEYWORD for item in signature)
        self._parameters = {
            item.name: item for item in signature if item.kind not in (item.VAR_POSITIONAL, item.VAR_KEYWORD)
        }
        self._arguments = self._bind()

    def __call__(self, **offers: Any) -> Any:
        if self.asks_for("options"):
            offers["options"] = options_of(self._options)
        return self._factory(**self._arguments, **{name: offers[name] for name in offers if self.asks_for(name)})

    def asks_for(self, name: str) -> bool:
        """Return whether the factory has a parameter of this name."""
        return name in self._parameters

    def _bind(self) -> dict[str, Any]:
        arguments = {}
        for name, value in self._given.items():
            if self.asks_for(name) and name not in self._supplied:
                # For a built-in, null leaves the default in place. The user's own factory gets the None.
                if value is not None or self._given.get("import"):
                    arguments[name] = self._convert(name, value)
            elif name not in self._our_keys and value is not None:
                self._check_extra_key(name)
                if self._takes_any:
                    arguments[name] = value
        for name, parameter in self._parameters.items():
            if parameter.default is parameter.empty and name not in (*arguments, *self._supplied):
                problem = f"{self._name} needs {name!r}: add that key (it may also ask for {', '.join(self._supplied)})"
                raise self._options.mistake(self._section, problem)
        return arguments

    def _convert(self, name: str, value: Any) -> Any:
        key = f"{self._section}.{name}"
        try:
            return as_declared(value, self._parameters[name], self._factory)
        except NotUnderstood as expected:
            shown = self._options.masker().value(value, key)
            raise self._options.mistake(key, f"expected {expected}, not {shown!r}") from None

    def _check_extra_key(self, name: str) -> None:
        """Raise for a key that is no parameter, unless the factory can still get at it and it is no slip."""
        key = f"{self._section}.{name}"
        # A key that no file has is a slip in a flag, rather than something that the factory reads from `options`.
        is_only_a_flag = any(f"{added}.".startswith(f"{key}.") for added in self._options.sources.added)
        is_reachable = self._takes_any or (self.asks_for("options") and not is_only_a_flag)
        left_out = {*self._parameters, *self._our_keys} - {*self._given, *self._supplied}
        if is_reachable and not nearest(name, left_out, _SLIP_EVEN_IF_ANY_KEY_GOES):
            return
        choices = {*left_out, *self._given} - {name, *self._supplied}
        raise self._options.mistake(key, f"{self._name} takes no such option{hint(name, choices)}")
