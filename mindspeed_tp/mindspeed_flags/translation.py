"""Applies the table to one command line."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache

from mindspeed_tp.mindspeed_flags import table
from mindspeed_tp.mindspeed_flags.line import Line, Refusal

#: A parser's flags, without their dashes, each with the words that it is limited to.
Known = Mapping[str, Collection[str] | None]


@dataclass
class Translation:
    words: list[str]
    #: The flags that were MindSpeed's, with their words.
    taken: dict[str, list[str]] = field(default_factory=dict)
    same_maths: list[str] = field(default_factory=list)
    saved_memory: list[str] = field(default_factory=list)
    #: By the way out.
    refused: dict[str, list[str]] = field(default_factory=dict)

    def refuse(self, hint: str, *flags: str) -> None:
        self.refused.setdefault(hint, []).extend(flags)

    def refusal(self) -> str:
        lines = (f"  {', '.join(flags)}: {hint}." for hint, flags in self.refused.items())
        return "\n".join(["mindspeed-tp cannot honour these flags of MindSpeed:", *lines])


def translate(words: Sequence[str], known: Known) -> Translation:
    """A line that has nothing of MindSpeed's comes back as it is."""
    line, result = Line(words), Translation(list(words))
    entries = {
        name: entry
        for name, given in dict(line.groups).items()
        if (entry := _entry(name, given, known))
    }
    if not entries:
        return result
    result.taken = {name: line.words(name) for name in entries}
    shown = {name: f"--{entry.replace('=', ' ').strip()}" for name, entry in entries.items()}

    def among(names: str) -> list[str]:
        return [shown[name] for name, entry in entries.items() if entry in names.split()]

    result.same_maths, result.saved_memory = among(table.SAME_MATHS), among(table.SAVED_MEMORY)
    for hint, names in table.REFUSED.items():
        for name in (name for name, entry in entries.items() if entry in names.split()):
            result.refuse(hint, " ".join([f"--{name}", *line.words(name)])[:80])
    for name, entry in entries.items():
        count = int("=" in entry)
        is_free = name in table.TAKE_SEVERAL_WORDS or entry in _refused_entries()
        if len(line.words(name)) != count and not is_free:
            problem = f"It takes {'one' if count else 'no'} value, but {line.text(name)!r} follows"
            result.refuse(problem, shown[name])
    for mapped in table.MAPPED:
        if flags := among(mapped.names):
            try:
                mapped.apply(line)
            except Refusal as refusal:
                result.refuse(str(refusal), *flags)
    line.drop(*(name for name in entries if name not in known))
    given = Line(words)
    for name in filter(None, dict(line.groups).keys() - known.keys()):
        if name not in given:
            result.refuse(
                "A flag above stands for it, which needs a newer megatron-core", f"--{name}"
            )
        elif result.refused:  # Else argparse says so.
            result.refuse("Neither Megatron nor MindSpeed has it. Check its spelling", f"--{name}")
    result.words = line.as_words()
    return result


def without_choices(words: Sequence[str]) -> list[str]:
    """Leaves out `--flag word` where the table has that very word."""
    line = Line(words)
    line.drop(
        *(name for name, given in line.groups if given and f"{name}={given[0]}" in _entries())
    )
    return line.as_words()


def _entry(name: str, given: list[str], known: Known) -> str | None:
    """The table's name for a flag, if it is the table's to deal with."""
    exact = f"{name}={given[0]}" if given else None
    if name == "spec":  # Megatron takes any module's name.
        candidates = [exact, "spec="] if given and given[0].partition(".")[0] in _PACKAGES else []
    elif name not in known:
        candidates = [exact, f"{name}=", name]
    else:
        choices = known[name]
        candidates = [exact] if given and choices and given[0] not in choices else []
    return next((each for each in candidates if each in _entries()), None)


_PACKAGES = ("mindspeed", "mindspeed_llm")


@cache
def _refused_entries() -> set[str]:
    return set(" ".join(table.REFUSED.values()).split())


@cache
def _entries() -> set[str]:
    accepted = table.SAME_MATHS, table.SAVED_MEMORY, *(each.names for each in table.MAPPED)
    return {*" ".join(accepted).split(), *_refused_entries()}
