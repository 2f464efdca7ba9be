"""What the mixtures of experts share: their tensors' names, and their two kinds of router."""

from __future__ import annotations

from mindspeed_tp.errors import UnsupportedError
from mindspeed_tp.hf.architecture import Settings
from mindspeed_tp.hf.config import Config
from mindspeed_tp.hf.families import llama
from mindspeed_tp.hf.families.family import EXPERT, Sources
from mindspeed_tp.hf.sizes import ModelSizes
from mindspeed_tp.hf.tensors import EXPERTS, ROUTER, SHARED
from mindspeed_tp.hf.transforms import GATE_AND_UP, SAME

MODULES = llama.MODULES | {
    ROUTER: ("mlp.gate", SAME),
    f"{ROUTER}expert_bias": ("mlp.gate.e_score_correction_bias", SAME),
    f"{EXPERTS}linear_fc1.weight": ("mlp.experts.gate_up_proj", SAME),
    f"{EXPERTS}linear_fc2.weight": ("mlp.experts.down_proj", SAME),
}


def per_expert(
    block: str = "mlp", gate: str = "gate_proj", up: str = "up_proj", down: str = "down_proj"
) -> Sources:
    expert = f"{block}.experts.{EXPERT}"
    return {
        ROUTER: (f"{block}.gate", SAME),
        f"{EXPERTS}linear_fc1.weight": (
            f"{expert}.{gate}.weight {expert}.{up}.weight",
            GATE_AND_UP,
        ),
        f"{EXPERTS}linear_fc2.weight": (f"{expert}.{down}.weight", SAME),
    }


def shared(module: str) -> Sources:
    return {
        f"{SHARED}linear_fc1.": (f"{module}.gate_proj {module}.up_proj", GATE_AND_UP),
        f"{SHARED}linear_fc2.": (f"{module}.down_proj", SAME),
    }


def softmax_router(config: Config, sizes: ModelSizes, normalises: bool) -> Settings:
    """Reads a softmax router. One that normalises its top k takes the softmax after the top k."""
    if normalises and sizes.top_k == 1:
        raise config.unsupported("num_experts_per_tok", "2 or more (with normalised weights)")
    return {"moe_router_pre_softmax": not normalises}


def sigmoid_router(config: Config, sizes: ModelSizes) -> Settings:
    if not sizes.shape.experts:
        config.ignore("norm_topk_prob routed_scaling_factor n_group topk_group")
        return {}
    # Megatron normalises the weights if there are several.
    config.require("norm_topk_prob", sizes.top_k > 1)
    settings = {
        "moe_router_score_function": "sigmoid",
        "moe_router_enable_expert_bias": True,
        "moe_router_topk_scaling_factor": config.number("routed_scaling_factor"),
        "moe_router_dtype": "fp32",
    }
    groups, chosen = config.size("n_group"), config.size("topk_group")
    if chosen == groups:
        return settings
    if chosen > groups or sizes.shape.experts.number % groups:
        raise config.unsupported("n_group", "a divisor of the experts that is at least topk_group")
    # transformers rates a group by its 2 best experts, and Megatron by top_k // topk_group.
    if sizes.top_k // chosen != 2:
        raise UnsupportedError(
            f"{config.file} has topk_group={chosen} and num_experts_per_tok={sizes.top_k}. "
            "Megatron chooses the same groups as transformers only with two experts for each "
            f"chosen group, or if all {groups} groups are chosen."
        )
    return settings | {"moe_router_num_groups": groups, "moe_router_group_topk": chosen}
