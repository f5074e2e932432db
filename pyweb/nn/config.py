"""Reads a `config.json`, and says what is wrong with it."""

from collections.abc import Collection, Mapping
from typing import Any, TypeVar

from pyweb.errors import LoadError, Unsupported
from pyweb.weights.parsing import is_positive

T = TypeVar("T")

_LARGEST_SIZE = 1 << 24
_MAX_LAYERS = 1024


class Config:
    """A setting that is null counts as missing. One that is missing and has no default is an error."""

    def __init__(self, settings: Mapping[str, Any], file: str = "config.json") -> None:
        self._file = file
        self._settings = {name: value for name, value in settings.items() if value is not None}
        self._nulls = {name: None for name, value in settings.items() if value is None}

    def has(self, name: str) -> bool:
        return name in self._settings

    def is_null(self, name: str) -> bool:
        """For the few settings, such as Mistral's window, where a null means "off" and not "the default"."""
        return name in self._nulls

    def get(self, name: str, kind: type[T], default: T | None = None) -> T:
        value = self._settings.get(name, default)
        if value is None:
            raise LoadError(f"{self._file} has no {name}; use the config that the model was published with")
        if kind is float and type(value) is int and abs(value) < 1e300:
            value = float(value)
        if type(value) is not kind:
            raise self._wrong(name, f"of type {kind.__name__}")
        return value

    def size(self, name: str, default: int | None = None, most: int = _LARGEST_SIZE) -> int:
        value = self.get(name, int, default)
        if not 0 < value <= most:
            raise self._wrong(name, f"from 1 to {most:,}")
        return value

    def number(self, name: str, default: float | None = None) -> float:
        value = self.get(name, float, default)
        if not is_positive(value):
            raise self._wrong(name, "above zero, and within single precision")
        return value

    def flag(self, name: str, default: bool = False) -> bool:
        return self.get(name, bool, default)

    def choice(self, name: str, supported: Collection[str], default: str | None = None) -> str:
        return check_supported(name, self.get(name, str, default), supported)

    def section(self, name: str) -> "Config":
        return Config(self.get(name, dict, {}), self._file)

    def over(self, defaults: "Config") -> "Config":
        """These settings, with the missing ones taken from `defaults`."""
        merged = Config(defaults._settings | self._settings, self._file)
        merged._nulls = {name: None for name in defaults._nulls if not self.has(name)} | self._nulls
        return merged

    def only(self, *names: str) -> "Config":
        return Config({name: self._settings.get(name) for name in names})

    def refuse(self, *names: str) -> None:
        """Raises `Unsupported` if any of these options, which pyweb does not implement, is set."""
        for name in names:
            if self._settings.get(name):
                raise Unsupported(f"{name} in config.json is not supported; pyweb runs models that leave it unset")

    @property
    def layers(self) -> int:
        return self.size("num_hidden_layers", most=_MAX_LAYERS)

    @property
    def hidden(self) -> int:
        return self.size("hidden_size")

    @property
    def eps(self) -> float:
        return self.number("rms_norm_eps", 1e-6)

    def layer_types(self, supported: Collection[str], default: list[str]) -> list[str]:
        kinds = self.get("layer_types", list, default)
        if len(kinds) != self.layers:
            raise self._wrong("layer_types", f"a list of {self.layers} names, one a layer")
        return [check_supported("layer type", str(kind), supported) for kind in kinds]

    def _wrong(self, name: str, wanted: str) -> LoadError:
        return LoadError(f"{name} in {self._file} is {self._settings.get(name)!r:.60}; it must be {wanted}")


def check_supported(name: str, value: str, supported: Collection[str]) -> str:
    if value not in supported:
        raise Unsupported(f"the {name} {value!r:.60} is not supported; pyweb runs {', '.join(supported)}")
    return value
