"""Translates one command line with the table of MindSpeed's flags."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from mindspeed_tp.mindspeed_flags import table
from mindspeed_tp.mindspeed_flags.line import Line, Refusal

#: A parser's flags, without their dashes, each with its `choices`.
Known = Mapping[str, Collection[str] | None]

_PACKAGES = ("mindspeed", "mindspeed_llm")
_REFUSED = set(" ".join(table.REFUSED.values()).split())
_ACCEPTED = table.SAME_MATHS, table.SAVED_MEMORY, *(each.names for each in table.MAPPED)
_ENTRIES = _REFUSED | set(" ".join(_ACCEPTED).split())


@dataclass
class Translation:
    words: list[str]
    #: The MindSpeed flags that were found, with their values.
    taken: dict[str, list[str]] = field(default_factory=dict)
    same_maths: list[str] = field(default_factory=list)
    saved_memory: list[str] = field(default_factory=list)
    #: The refused flags, by their hint.
    refused: dict[str, list[str]] = field(default_factory=dict)

    def refuse(self, hint: str, *flags: str) -> None:
        self.refused.setdefault(hint, []).extend(flags)

    def refusal(self) -> str:
        lines = (f"  {', '.join(flags)}: {hint}." for hint, flags in self.refused.items())
        return "\n".join(["mindspeed-tp cannot honour these flags of MindSpeed:", *lines])


def translate(words: Sequence[str], known: Known) -> Translation:
    """Translates `words` for a parser with the `known` flags. Only MindSpeed's flags change."""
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
        is_free = name in table.TAKE_SEVERAL_WORDS or entry in _REFUSED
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
            result.refuse("The translation needs it, so use a newer megatron-core", f"--{name}")
        elif result.refused:  # With no other refusal, argparse reports the unknown flag.
            result.refuse("Neither Megatron nor MindSpeed has it. Check its spelling", f"--{name}")
    result.words = line.as_words()
    return result


def without_choices(words: Sequence[str]) -> list[str]:
    """Removes each `--flag word` for which the table has the entry `flag=word`."""
    line = Line(words)
    listed = (name for name, given in line.groups if given and f"{name}={given[0]}" in _ENTRIES)
    line.drop(*listed)
    return line.as_words()


def _entry(name: str, given: list[str], known: Known) -> str | None:
    """Returns the table's entry for a flag, or None if the flag is left to the script's parser."""
    exact = f"{name}={given[0]}" if given else None
    if name == "spec":  # Megatron takes any module's name.
        candidates = [exact, "spec="] if given and given[0].partition(".")[0] in _PACKAGES else []
    elif name not in known:
        candidates = [exact, f"{name}=", name]
    else:
        choices = known[name]
        candidates = [exact] if given and choices and given[0] not in choices else []
    return next((each for each in candidates if each in _ENTRIES), None)
