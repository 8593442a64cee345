"""Typed access to the keys of a `config.json`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from meshfit.errors import MeshfitError, nearest

_LARGEST_DIMENSION = 2**31


@dataclass(frozen=True)
class Config:
    values: Mapping[str, Any]
    source: str

    def with_defaults(self, **defaults: object) -> "Config":
        """Fills absent keys as the family's class in transformers does. A null stays null."""
        for key in defaults:
            self._get(key)
        return Config(defaults | dict(self.values), self.source)

    def _get(self, key: str) -> Any:
        """Passed over, a misspelt key would silently describe another model."""
        if key not in self.values:
            # transformers itself saves some keys with a leading underscore.
            others = (other for other in self.values if other != f"_{key}")
            if misspelt := nearest(key, others, cutoff=0.9):
                raise self.error(misspelt[0], f"unknown key. Did you mean {key}?")
        return self.values.get(key)

    def error(self, key: str, problem: str) -> MeshfitError:
        return MeshfitError(f"{self.source}, {key}: {problem}")

    def size(self, *keys: str) -> int:
        """A dimension that must be given, under any of its spellings."""
        for key in keys:
            if (value := self.optional_size(key)) is not None:
                return value
        raise self.error(keys[0], "this key is required. Add it.")

    def optional_size(self, key: str, least: int = 1) -> int | None:
        value = self._get(key)
        if value is None:
            return None
        if type(value) is not int or not least <= value < _LARGEST_DIMENSION:
            raise self.error(key, f"must be a whole number from {least} to 2^31, not {value!r}.")
        return value

    def flag(self, key: str) -> bool:
        value = self._get(key)
        if value is not None and not isinstance(value, bool):
            raise self.error(key, f"must be true or false, not {value!r}.")
        return bool(value)

    def items(self, key: str) -> list[Any] | None:
        value = self._get(key)
        if value is not None and not isinstance(value, list):
            raise self.error(key, f"must be a list, not {value!r}.")
        return value
