"""Without TE, the router, MLA and multi-token prediction use names that are missing or fake."""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from contextlib import suppress

from mindspeed_tp.backends.redirection import Redirection


def missing_te_names() -> Iterator[Redirection]:
    for path in (
        "transformer.moe.moe_utils",
        "transformer.multi_latent_attention",
        "tensor_parallel.inference_layers",
    ):
        with suppress(ModuleNotFoundError):
            module = importlib.import_module(f"megatron.core.{path}")
            for name, value in _mended(path, vars(module)).items():
                yield Redirection(module, name, value)


def _mended(path: str, names: dict[str, object]) -> dict[str, object]:
    if path.endswith("moe_utils"):
        return {} if "te_general_gemm" in names else {"te_general_gemm": None}
    fakes = [name for name, value in names.items() if not isinstance(value, type)]
    if path.endswith("inference_layers"):
        return {name: _empty_class(name) for name in fakes if name.endswith("Linear")}
    mended: dict[str, object] = {"HAVE_TE": False} if "TELinear" in fakes else {}
    return mended | {name: _empty_class(name) for name in fakes if name == "QuantizedTensor"}


def _empty_class(name: str) -> type:
    """Nothing is an instance of it."""
    return type(name, (), {})
