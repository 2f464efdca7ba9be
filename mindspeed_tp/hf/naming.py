"""Which of its family's conventions a model's files follow. An import keeps that for the export."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from mindspeed_tp.hf import hub
from mindspeed_tp.hf.families.family import Family
from mindspeed_tp.hf.tensor_files import Header

NAMING, LM_HEAD = "mindspeed_tp_naming.json", "lm_head.weight"
_FORMAT = 1


class Naming(NamedTuple):
    #: Whether the names start with `Family.base`.
    base: bool = True
    #: Whether a tied output layer is stored too.
    tied_copy: bool = False
    #: Whether one tensor holds all experts of a layer.
    fused_experts: bool = False
    #: The same for multi-token prediction, which Qwen3.5 stores the other way.
    fused_mtp_experts: bool = False
    #: Whether the names start with `Family.other_base`.
    other_base: bool = False
    #: Whether `Mtp.copies` are left out.
    no_mtp_copies: bool = False
    #: Whether Gated DeltaNet's norm is float32. If not, it has the embedding's type.
    float32_gated_norm: bool = False

    @classmethod
    def of(
        cls, headers: Mapping[str, Header], family: Family, tied: bool, mtp: tuple[str, ...]
    ) -> Naming:
        """`mtp` has the prefixes of multi-token prediction."""
        fused = [name.startswith(mtp) for name in headers if name.endswith(".experts.down_proj")]
        copies = tuple(family.mtp.copies) if family.mtp and mtp else ()
        of_mtp = (name for name in headers if name.startswith(mtp))
        norms = (each for name, each in headers.items() if name.endswith("linear_attn.norm.weight"))
        return cls(
            base=any(name.startswith(family.base) for name in headers),
            tied_copy=tied and LM_HEAD in headers,
            fused_experts=not all(fused),
            fused_mtp_experts=any(fused),
            other_base=any(name.startswith(family.other_base or ()) for name in headers),
            no_mtp_copies=bool(copies) and not any(name.endswith(copies) for name in of_mtp),
            float32_gated_norm=any(each.dtype == "F32" for each in norms),
        )

    @classmethod
    def read(cls, folder: Path) -> Naming:
        file = folder / NAMING
        saved = hub.read_json(file) if file.is_file() else {}
        if saved.get("format", _FORMAT) != _FORMAT:
            raise ValueError(f"{file} needs a newer mindspeed-tp.")
        return cls(**{name: bool(saved[name]) for name in saved.keys() & cls._fields})

    def write(self, folder: Path) -> None:
        # A run compares this file with that of its import, which an older release may have made.
        always = ("base", "tied_copy")
        saved = {name: each for name, each in self._asdict().items() if each or name in always}
        (folder / NAMING).write_text(json.dumps({"format": _FORMAT, **saved}))

    def prefix(self, family: Family) -> str:
        return family.other_base if self.other_base else family.base if self.base else ""
