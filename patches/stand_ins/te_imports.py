"""Defines the names from TE that Megatron's modules leave undefined or mocked without TE."""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from contextlib import suppress
from types import ModuleType

from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.torch_norm import WrappedTorchNorm

from mindspeed_tp.backends.libraries import has_te
from mindspeed_tp.backends.redirection import Redirection
from mindspeed_tp.layers.like_te.linear import ReplicatedLinear
from mindspeed_tp_patches.stand_ins.provider import SpecProviderLikeTE

_PROVIDER: dict[str, object] = {"TESpecProvider": SpecProviderLikeTE}
_STAND_INS: dict[str, dict[str, object]] = {
    "extensions.transformer_engine_spec_provider": _PROVIDER,
    "models.gpt.gpt_layer_specs": _PROVIDER | {"TENorm": WrappedTorchNorm, "TEFusedMLP": MLP},
    "models.gpt.moe_module_specs": _PROVIDER,
    "tensor_parallel.inference_layers": {},
    # There, `HAVE_TE` guards only the latent projections.
    "transformer.moe.moe_layer": {
        "HAVE_TE": True,
        "TELinear": ReplicatedLinear,
        "TENorm": WrappedTorchNorm,
    },
    "transformer.moe.moe_utils": {"te_general_gemm": None},
    "transformer.multi_latent_attention": {"HAVE_TE": False, "TELinear": ReplicatedLinear},
    "transformer.multi_token_prediction": _PROVIDER,
}


def missing_te_names() -> Iterator[Redirection]:
    if has_te():
        return
    for path, stand_ins in _STAND_INS.items():
        with suppress(ModuleNotFoundError):
            module = importlib.import_module(f"megatron.core.{path}")
            for name, value in (_for_isinstance(module) | stand_ins).items():
                yield Redirection(module, name, value)


def _for_isinstance(module: ModuleType) -> dict[str, object]:
    """Returns empty classes to replace the mocks, on which `isinstance` would raise."""
    ending = "Linear" if module.__name__.endswith("inference_layers") else "QuantizedTensor"
    return {
        name: type(name, (), {})
        for name, value in vars(module).items()
        if name.endswith(ending) and not isinstance(value, type)
    }
