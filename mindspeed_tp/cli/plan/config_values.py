"""Reads sizes and switches out of a Hugging Face config, and refuses what is not plainly one."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mindspeed_tp.errors import UnsupportedError
from mindspeed_tp.layout import limits


@dataclass(frozen=True)
class ConfigValues:
    file: Path
    values: dict[str, Any]

    def gives(self, *keys: str) -> bool:
        return any(self.values.get(key) is not None for key in keys)

    def size(self, *keys: str, default: int | None = None, limit: int = limits.MAX_WIDTH) -> int:
        """`keys` are names for one size. `default` serves where all are null or absent."""
        sizes = {key: self._whole_number(key, limit) for key in keys if self.gives(key)}
        if len(set(sizes.values())) > 1:
            both = " and ".join(f"{key}={size}" for key, size in sizes.items())
            raise ValueError(f"{self.file} gives one size twice, as {both}. Keep one.")
        if size := next(iter(sizes.values()), default):
            return size
        raise ValueError(
            f"{self.file} lacks {' or '.join(keys)}. Add it, or give Megatron's flags."
        )

    def count(self, key: str) -> int:
        """A size that may be 0."""
        return 0 if self.values.get(key) == 0 else self.size(key)

    def layers(self, key: str) -> set[int]:
        numbers = self.values.get(key) or []
        if not isinstance(numbers, list) or any(type(each) is not int for each in numbers):
            raise self._bad_value(key, "a list of layer numbers")
        return set(numbers)

    def switch(self, key: str, default: bool = False) -> bool:
        value = self.values.get(key, default)
        # Null may mean "off" or "the default", so it is clear only where the two agree.
        if value is None and not default:
            return False
        if value not in (True, False):
            raise self._bad_value(key, "true or false")
        return bool(value)

    def refusal(self, cause: str) -> UnsupportedError:
        return UnsupportedError(
            f"{self.file} describes a model with {cause}, which plan cannot count. It covers "
            "dense models whose layers are all alike, and the best-known mixtures of experts. "
            "For other experts or latent attention, give Megatron's flags."
        )

    def _whole_number(self, key: str, limit: int) -> int:
        value = self.values[key]
        if type(value) not in (int, float) or value < 1 or value % 1 != 0:
            raise self._bad_value(key, "a whole number above 0, without quotes")
        limits.require_at_most(limit, value, f"{key} in {self.file}")
        return int(value)

    def _bad_value(self, key: str, wanted: str) -> ValueError:
        value = json.dumps(self.values[key])
        return ValueError(f"{key} in {self.file} is {value:.60}; it must be {wanted}.")
