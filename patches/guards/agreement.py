"""Ranks that disagree would wait for each other in a collective. These checks stop them first."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any
from weakref import WeakSet

import torch.distributed as dist
from torch.distributed import ProcessGroup

from mindspeed_tp import environment
from mindspeed_tp.backends import consensus, installation_facts
from mindspeed_tp_patches.engine.registry import Original, bind, patch
from mindspeed_tp_patches.policy import choice

_SETTINGS = (
    "num_layers",
    "params_dtype",
    "sequence_parallel",
    "num_moe_experts",
    "moe_ffn_hidden_size",
    "moe_shared_expert_intermediate_size",
    "mtp_num_layers",
    "kv_lora_rank",
    "q_lora_rank",
    "v_head_dim",
)

_checked: WeakSet[Any] = WeakSet()


def _require_same(subject: str, facts: dict[str, Any], group: ProcessGroup | None) -> None:
    if group is not None and group.size() > 1 and dist.get_backend(group) != "fake":
        store = dist.distributed_c10d._get_process_group_store(group)
        members = dist.get_process_group_ranks(group)
        consensus.require_same(subject, facts, store, members, dist.get_rank())


@patch(
    "megatron.core.parallel_state:initialize_model_parallel",
    reason="Stops ranks that disagree on the device, the version or the parallel sizes.",
)
def check_job(original: Original, *args: Any, **kwargs: Any) -> None:
    arguments = bind(original, *args, **kwargs).arguments
    sizes = {name: size for name, size in arguments.items() if name.endswith("parallel_size")}
    _require_same("set-up", installation_facts(), dist.group.WORLD)
    _require_same("parallel sizes", sizes, dist.group.WORLD)
    original(*args, **kwargs)


def check_model(model: Any) -> None:
    """Before its first forward pass: a script may build a model on some of the ranks only."""
    if model not in _checked:
        facts = asdict(choice.shape_of(model.config, model.vocab_size))
        facts |= {name: getattr(model.config, name, None) for name in _SETTINGS}
        facts["layers"] = "unaligned" if getattr(model, "unaligned_layout", None) else "stock"
        cut = getattr(model, "vocabulary_cut", None)
        facts[f"the effect of {environment.EVEN_LOGITS}"] = cut is not None and cut.padded
        _require_same("model", facts, choice.blocks_of(model).tp_group)
        _checked.add(model)


@patch(
    "megatron.core.distributed.distributed_data_parallel:DistributedDataParallel.__init__",
    reason="Stops replicas that disagree on the model's size.",
)
def check_replicas(original: Original, wrapper: Any, *args: Any, **kwargs: Any) -> None:
    original(wrapper, *args, **kwargs)
    dense = [p for p in wrapper.parameters() if p.requires_grad and getattr(p, "allreduce", True)]
    facts = {"the number of trained parameters": sum(parameter.numel() for parameter in dense)}
    _require_same("replicas", facts, wrapper.dp_cp_group)
