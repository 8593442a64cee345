"""Typed access to the keys of a `config.json`."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from meshfit.errors import MeshfitError, nearest

_LARGEST_DIMENSION = 2**31
# Published keys that are a letter or two from another, and are no misspelling of it.
_LOOKALIKES = {
    "mtp_hybrid_override_pattern",
    "nope_layer_interval",
    "qk_nope_head_dim",
    "qk_rope_head_dim",
}


@dataclass(frozen=True)
class Config:
    values: Mapping[str, Any]
    source: str
    spellings: Mapping[str, str] = field(default_factory=dict)

    def with_spellings(self, **spellings: str) -> "Config":
        """Gives the family's own names for the usual keys. A file may use either."""
        return replace(self, spellings={**self.spellings, **spellings})

    def with_values(self, **values: object) -> "Config":
        return replace(self, values={**self.values, **values})

    def with_defaults(self, **defaults: object) -> "Config":
        """Fills absent keys as the family's class in transformers does. A null stays null."""
        for key in defaults:
            self.get(key)  # Refuses a misspelling, which the default would hide.
        spelt = {self._spelt(key): value for key, value in defaults.items()}
        return replace(self, values={**spelt, **self.values})

    def _spelt(self, key: str) -> str:
        own = self.spellings.get(key, key)
        return key if key in self.values and own not in self.values else own

    def get(self, key: str) -> Any:
        """Passed over, a misspelt key would silently describe another model."""
        key = self._spelt(key)
        if key not in self.values:
            # transformers itself saves some keys with a leading underscore.
            others = self.values.keys() - _LOOKALIKES - {f"_{key}"}
            if misspelt := nearest(key, others, cutoff=0.9):
                raise self.error(misspelt[0], f"unknown key. Did you mean {key}?")
        return self.values.get(key)

    def error(self, key: str, problem: str) -> MeshfitError:
        return MeshfitError(f"{self.source}, {self._spelt(key)}: {problem}")

    def size(self, key: str) -> int:
        """A dimension that must be given."""
        if (value := self.optional_size(key)) is None:
            raise self.error(key, "this key is required. Add it.")
        return value

    def optional_size(self, key: str, least: int = 1) -> int | None:
        value = self.get(key)
        if value is None:
            return None
        if type(value) is not int or not least <= value < _LARGEST_DIMENSION:
            raise self.error(key, f"must be a whole number from {least} to 2^31, not {value!r}.")
        return value

    def count(self, key: str) -> int:
        """A number that may be 0, as it is when null."""
        return self.optional_size(key, least=0) or 0

    def flag(self, key: str) -> bool:
        value = self.get(key)
        if value is not None and not isinstance(value, bool):
            raise self.error(key, f"must be true or false, not {value!r}.")
        return bool(value)

    def items(self, key: str) -> list[Any] | None:
        value = self.get(key)
        if value is not None and not isinstance(value, list):
            raise self.error(key, f"must be a list, not {value!r}.")
        return value
