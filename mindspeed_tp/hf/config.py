"""Reads and validates the values of a Hugging Face config."""

from __future__ import annotations

import json
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from mindspeed_tp.errors import UnsupportedError
from mindspeed_tp.layout import limits


class MissingKeyError(ValueError):
    """A config has none of the `keys` under which it could state a value."""

    def __init__(self, file: Path, keys: tuple[str, ...]) -> None:
        super().__init__(f"{file} lacks {' or '.join(keys)}. Add it, or give Megatron's flags.")
        self.keys = keys


@dataclass(frozen=True)
class Config:
    """The content of a config.json, with accessors that name the key in their errors."""

    file: Path
    values: dict[str, Any]
    #: The file's own content, if `values` has been through transformers.
    written: dict[str, Any] | None = None
    #: The keys that are null though transformers needs a value. Any other null counts as absent.
    bad_nulls: frozenset[str] = frozenset()
    #: The keys that were read or ignored on purpose. A conversion refuses the others.
    read_keys: set[str] = field(default_factory=set)

    def __getitem__(self, key: str) -> Any:
        self.read_keys.add(key)
        return self.values.get(key)

    def gives(self, *keys: str) -> bool:
        """Returns whether any of `keys` has a value."""
        return any(self[key] is not None or key in self.bad_nulls for key in keys)

    def ignore(self, keys: str) -> None:
        """Marks `keys`, which are separated by spaces, as having no effect on the model."""
        self.read_keys.update(keys.split())

    def with_defaults(self, defaults: dict[str, Any]) -> Config:
        return replace(self, values=defaults | self.values)

    def as_written(self) -> Config:
        return Config(self.file, self.written or self.values)

    def size(self, *keys: str, default: int | None = None, limit: int = limits.MAX_WIDTH) -> int:
        """Returns the size under the synonyms `keys`, or `default` if all are null or absent."""
        sizes = {key: self._whole_number(key, limit) for key in keys if self.gives(key)}
        if len(set(sizes.values())) > 1:
            both = " and ".join(f"{key}={size}" for key, size in sizes.items())
            raise ValueError(f"{self.file} gives one size twice, as {both}. Keep one.")
        if size := next(iter(sizes.values()), default):
            return size
        self.require_key(*keys)
        raise ValueError(f"{self.file} lacks {' or '.join(keys)}, which is null. Set it.")

    def size_or_null(self, key: str) -> int | None:
        return None if self[key] is None else self.size(key)

    def count(self, key: str) -> int:
        """Returns a size that may be 0."""
        return 0 if self[key] == 0 else self.size(key)

    def number(self, key: str, default: float | None = None) -> float:
        value: Any = default if self[key] is None else self[key]
        if type(value) not in (int, float) or not 0 < value <= sys.float_info.max:
            raise self._bad_value(key, "a number above 0")
        return value

    def fraction(self, key: str) -> float:
        if type(self[key]) not in (int, float) or not 0 <= self[key] <= 1:
            raise self._bad_value(key, "a number from 0 to 1")
        return self[key]

    def layers(self, key: str) -> set[int]:
        numbers = self[key] or []
        if not isinstance(numbers, list) or any(type(each) is not int for each in numbers):
            raise self._bad_value(key, "a list of layer numbers")
        return set(numbers)

    def for_each_layer(self, key: str, layers: int, off: object, on: object) -> list[int]:
        """Reads a list with an entry for each layer. Returns 0 for `off` and 1 for `on`."""
        kinds = self[key][:layers] if isinstance(self[key], list) else []
        if len(kinds) < layers or any(kind not in (off, on) for kind in kinds):
            raise self._bad_value(key, f"{off!r} or {on!r} for each of the {layers} layers")
        return [int(kind == on) for kind in kinds]

    def table(self, key: str) -> Config:
        if not isinstance(self[key], dict):
            raise self._bad_value(key, "an object")
        return Config(self.file, self[key])

    def switch(self, key: str, default: bool = False) -> bool:
        value = self[key] if key in self.values else default
        # Null may mean "off" or "the default", so it is accepted only if the default is off.
        if value is None and not default:
            return False
        if value not in (True, False):
            raise self._bad_value(key, "true or false")
        return bool(value)

    def require_key(self, *keys: str) -> None:
        """Raises `MissingKeyError` unless one of `keys` is there. Its value may be null."""
        if not any(key in self.values for key in keys):
            raise MissingKeyError(self.file, keys)

    def require(self, key: str, *allowed: object) -> None:
        """Refuses the model unless `key` has one of the values `allowed`."""
        if self[key] not in allowed:
            raise self.unsupported(key, " or ".join(map(repr, allowed)))

    def unsupported(self, key: str, supported: str) -> UnsupportedError:
        return UnsupportedError(
            f"{self.file} has {key}={self[key]!r:.200}, but only {supported} is supported."
        )

    def refusal(self, feature: str) -> UnsupportedError:
        """Returns the error for a model with a `feature` that `plan` cannot count."""
        return UnsupportedError(
            f"{self.file} describes a model with {feature}, which plan cannot count. It covers "
            "dense models whose layers are all alike, and the families that import-hf takes. "
            "For another model, give Megatron's flags."
        )

    def _whole_number(self, key: str, limit: int) -> int:
        value = self.values[key]
        if type(value) not in (int, float) or value < 1 or value % 1 != 0:
            raise self._bad_value(key, "a whole number above 0, without quotes")
        limits.require_at_most(limit, value, f"{key} in {self.file}")
        return int(value)

    def _bad_value(self, key: str, wanted: str) -> ValueError:
        value = json.dumps(self[key])
        return ValueError(f"{key} in {self.file} is {value:.60}; it must be {wanted}.")
