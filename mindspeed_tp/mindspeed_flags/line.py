"""An editable command line."""

from __future__ import annotations

from collections.abc import Sequence


class Refusal(Exception):
    """Says why a flag cannot be translated, and what to do instead."""


class Line:
    """Flags with their values, by name without the dashes. As in argparse, the last one wins."""

    def __init__(self, words: Sequence[str]) -> None:
        self.groups: list[tuple[str, list[str]]] = [("", [])]
        for word in words:
            if word.startswith("--") and word != "--":
                name, has_value, value = word[2:].partition("=")
                self.groups.append((name, [value] if has_value else []))
            else:
                self.groups[-1][1].append(word)

    def __contains__(self, name: str) -> bool:
        return any(name == given for given, _ in self.groups)

    def words(self, name: str) -> list[str]:
        return dict(self.groups).get(name, [])

    def text(self, name: str, default: str = "") -> str:
        return " ".join(self.words(name)) or default

    def number(self, name: str, default: int | None = None) -> int:
        if name not in self and default is not None:
            return default
        try:
            return int(self.text(name))
        except ValueError:
            raise Refusal(f"It needs --{name} with a whole number") from None

    def drop(self, *names: str) -> None:
        self.groups = [group for group in self.groups if group[0] not in names]

    def set(self, name: str, *words: object) -> None:
        self.drop(name)
        self.groups.append((name, [str(word) for word in words]))

    def as_words(self) -> list[str]:
        words = []
        for name, values in self.groups:
            if name and len(values) == 1 and values[0].startswith("-"):
                words.append(f"--{name}={values[0]}")  # or argparse may take it for a flag
            else:
                words += [f"--{name}", *values] if name else values
        return words
