"""Cleans up a command line that was pasted into `plan`, and reports the words that it skips."""

from __future__ import annotations

import argparse
import re
import sys
import unicodedata
from collections.abc import Collection, Sequence


def tidy(words: Sequence[str], parser: argparse.ArgumentParser) -> list[str]:
    """Returns the words without white space around them, such as the CR of a Windows line end.

    Raises if one of the parser's flags is written so that the parser would not find it.
    """
    known = parser._option_string_actions
    words = [word.removeprefix("\N{BYTE ORDER MARK}").strip() for word in words]
    for word in words:
        name, _, value = word.partition("=")
        if flag := _flag_within(value if name in known else word, known):
            raise ValueError(
                f"{word!a} looks like {flag}, but is not that flag. Type it again as a word of its "
                "own, with plain dashes and spaces, and without quotes."
            )
    # After a launcher's `--`, argparse would take no later word for a flag.
    return [word for word in words if word != "--"]


def name_skipped(words: Sequence[str]) -> None:
    """Prints the words that went unread, so that a misspelt flag shows. Numbers are left out."""
    if names := [word for word in words if re.search("[A-Za-z]{2}", word)]:
        print(f"mindspeed-tp: plan skips {ascii(' '.join(names))[1:-1]}", file=sys.stderr)


def _flag_within(text: str, known: Collection[str]) -> str | None:
    """Finds a known flag beside quotes or spaces, or with other dashes, underscores or capitals."""
    plain = "".join(map(_plain, unicodedata.normalize("NFKC", text).lower()))
    for run in re.findall(r"(?<![\w/.-])-[\w-]+", plain):
        for name in run.replace("_", "-").split("--"):
            if (flag := f"--{name.strip('-')}") in known:
                return flag
    return None


def _plain(character: str) -> str:
    """Undoes a word processor's dashes, and drops a web page's invisible characters."""
    if character == "\N{MINUS SIGN}":
        return "-"
    return {"Pd": "-", "Cf": ""}.get(unicodedata.category(character), character)
