"""Lets ms-swift and verl start without Transformer Engine (TE), and on Ascend without MindSpeed.

There they expect MindSpeed to imitate TE. Here only their own modules find an imitation, since
Megatron and other libraries would act on a package of that name.
"""

from __future__ import annotations

from contextlib import nullcontext
from types import SimpleNamespace

from mindspeed_tp.backends import libraries
from mindspeed_tp_patches.engine.imports import Finder, Overrides

#: These modules' code for Ascend suits layers like Megatron's own, which ours are on any device.
_AS_ON_ASCEND = ("mcore_bridge.tuners.lora", "mcore_bridge.patcher")
#: These modules' code for Ascend is about the device. All others' is about MindSpeed.
_ABOUT_THE_DEVICE = (
    "mcore_bridge.tuners.npu_lora",
    "mcore_bridge.utils.torch_utils",
    "swift.megatron.trainers.rollout_mixin",
)


def _overrides_for(module: str) -> Overrides:
    if libraries.has_te():
        return {}
    if module.startswith("verl."):
        return {
            "verl.utils.device": {"is_npu_available": False},
            "mindspeed.megatron_adaptor": {"repatch": None},
        }
    from mindspeed_tp_patches.stand_ins.te_classes import BY_NAME

    without_fp8 = dict.fromkeys(("fp8_model_init", "fp8_autocast"), _without_fp8)
    overrides: dict[str, dict[str, object]] = {
        "transformer_engine": {"pytorch": SimpleNamespace(**without_fp8)},
        "transformer_engine.pytorch.attention": {
            "apply_rotary_pos_emb": None,
            "_SplitAlongDim": None,
        },
        "megatron.core.extensions.transformer_engine": BY_NAME,
    }
    if module not in _ABOUT_THE_DEVICE:
        is_on_ascend = module in _AS_ON_ASCEND
        overrides["transformers.utils"] = {"is_torch_npu_available": lambda: is_on_ascend}
    return overrides


def _without_fp8(*, enabled: bool) -> nullcontext:
    """mcore-bridge calls TE's contexts only to turn FP8 off."""
    return nullcontext()


FINDER = Finder(
    ("swift.megatron", "mcore_bridge", "verl.models.mcore.util", "verl.workers.engine.mindspeed"),
    _overrides_for,
)
