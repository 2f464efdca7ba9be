"""Stops ranks whose settings differ, before they hang in a collective."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict

import torch.distributed as dist
from megatron.core.distributed import DistributedDataParallel
from megatron.core.models.common.language_module.language_module import LanguageModule
from torch.distributed import ProcessGroup

from mindspeed_tp import environment
from mindspeed_tp.backends import consensus, installation_facts
from mindspeed_tp.backends.libraries import has_te
from mindspeed_tp.layers.state import decision_of
from mindspeed_tp_patches.engine import Call, patch
from mindspeed_tp_patches.policy import all_ranks, decisions, modules

_SETTINGS = ("num_layers", "params_dtype", "sequence_parallel", "num_moe_experts", "mtp_num_layers")


def _require_same(subject: str, facts: Mapping[str, object], group: ProcessGroup | None) -> None:
    if group is not None and group.size() > 1 and dist.get_backend(group) != "fake":
        store = all_ranks.store_of(group)
        members = dist.get_process_group_ranks(group)
        consensus.require_same(subject, facts, store, members, dist.get_rank())


@patch(
    "megatron.core.parallel_state:initialize_model_parallel",
    reason="Stops ranks that disagree on the device, the version or the parallel sizes.",
)
def check_job(call: Call) -> None:
    sizes = {n: call.argument(n) for n in call.target.names if n.endswith("parallel_size")}
    _require_same("set-up", installation_facts(), dist.group.WORLD)
    _require_same("parallel sizes", sizes, dist.group.WORLD)
    environment.speeds_on(sizes["tensor_model_parallel_size"])
    call()


def check_model(model: LanguageModule) -> None:
    """Compares the TP ranks' models at the first forward pass: a rank may build one alone."""
    if (group := modules.tp_group_of(model.pg_collection)) is None:
        return
    facts = asdict(decisions.shape_of(model.config, group.size(), model.vocab_size))
    facts |= {name: getattr(model.config, name) for name in _SETTINGS}
    decision = decision_of(model)
    facts["layers"] = "unaligned" if decision else "stock"
    facts["keeping TE's layers"] = has_te() and (decision is None or decision.keeps_te)
    facts["FP8"] = model.config.fp8 and (model.config.fp8, model.config.fp8_recipe)
    _require_same("model", facts, group)


@patch(
    "megatron.core.distributed.distributed_data_parallel:DistributedDataParallel.__init__",
    reason="Stops replicas that disagree on the model's size.",
)
def check_replicas(call: Call, wrapper: DistributedDataParallel) -> None:
    call()
    dense = [p for p in wrapper.parameters() if p.requires_grad and getattr(p, "allreduce", True)]
    facts = {"the number of trained parameters": sum(parameter.numel() for parameter in dense)}
    _require_same("replicas", facts, wrapper.dp_cp_group)
