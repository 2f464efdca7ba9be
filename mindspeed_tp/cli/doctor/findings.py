"""One line of `mindspeed-tp doctor`'s report."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    subject: str
    detail: str
    status: Literal["", "ok", "note", "FAIL"] = ""

    @classmethod
    def of_check(cls, subject: str, detail: str, passed: bool) -> Finding:
        return cls(subject, detail, "ok" if passed else "FAIL")

    def __str__(self) -> str:
        return f"{self.status:4}  {self.subject:27}  {self.detail}"
