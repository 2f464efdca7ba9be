"""For a model in TE's shape: each parameter's former name, place and cut."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.transformer_layer import TransformerLayer
from torch import Tensor
from torch.nn import Module, Parameter

from mindspeed_tp.layers.shard_spec import ShardSpec, rows
from mindspeed_tp.layers.state import decision_of
from mindspeed_tp.layout import Split, axes

#: In a layer, each norm that TE fuses into the linear after it.
FUSED_NORMS = {
    "input_layernorm": "self_attention.linear_qkv",
    "self_attention.q_layernorm": "self_attention.linear_q_up_proj",
    "self_attention.kv_layernorm": "self_attention.linear_kv_up_proj",
    "pre_mlp_layernorm": "mlp.linear_fc1",
}
DOWN_PROJECTIONS = {"linear_q_down_proj": axes.QUERY_LATENT, "linear_kv_down_proj": axes.KV_LATENT}
EXPERTS = "mlp.experts"
LINEARS, KINDS = ("linear_fc1", "linear_fc2"), ("weight", "bias")


class Reshard(NamedTuple):
    """How the rows of a parameter were split in stored state, and how they are split now."""

    stored: ShardSpec
    #: None if every rank now has the parameter whole.
    now: ShardSpec | None = None

    def move(self, stored_shard: Tensor) -> Tensor:
        """Returns today's shard. All ranks of the group call it."""
        whole = self.stored.gather(stored_shard)
        return self.now.shard(whole) if self.now else whole


def layers_of(model: Module) -> Iterator[tuple[str, TransformerLayer]]:
    return (pair for pair in model.named_modules() if isinstance(pair[1], TransformerLayer))


def _part(layer: Module, path: str) -> Module | None:
    try:
        return layer.get_submodule(path)
    except AttributeError:
        return None


def fused_norms(layer: TransformerLayer) -> dict[str, str]:
    return {
        norm: linear
        for norm, linear in FUSED_NORMS.items()
        if isinstance(_part(layer, norm), IdentityOp)
        and hasattr(_part(layer, linear), "layer_norm_weight")
    }


def grouped_experts(layer: TransformerLayer) -> int:
    """How many this rank has."""
    return getattr(_part(layer, f"{EXPERTS}.linear_fc1"), "num_gemms", 0)


def renamed(layer: TransformerLayer) -> dict[str, str]:
    """From former names to today's, within the layer and in the former order."""
    names = {
        f"{norm}.{kind}": f"{linear}.layer_norm_{kind}"
        for norm, linear in fused_norms(layer).items()
        for kind in KINDS
    }
    return names | {
        f"{EXPERTS}.local_experts.{expert}.{linear}.{kind}": f"{EXPERTS}.{linear}.{kind}{expert}"
        for expert in range(grouped_experts(layer))
        for linear in LINEARS
        for kind in KINDS
    }


def formerly_split(layer: TransformerLayer) -> dict[str, Reshard]:
    """Latent attention's down-projections, where every rank has them whole."""
    attention, found = layer.self_attention, {}
    decision = decision_of(attention)
    for name, axis in DOWN_PROJECTIONS.items():
        weight = getattr(_part(attention, name), "weight", None)
        if weight is None or getattr(weight, "tensor_model_parallel", False):
            continue
        group = attention.pg_collection.tp
        split = decision.layout[axis] if decision else Split.balanced(len(weight), group.size())
        if group.size() > 1:
            found[f"self_attention.{name}.weight"] = Reshard(replace(rows(split), group=group))
    return found


def weights_to_tes_shape(layer: TransformerLayer, state: dict, prefix: str) -> bool:
    """Renames and gathers a layer's weights in `state`, and returns whether any has changed."""
    is_changed = False
    for former, now in renamed(layer).items():
        if prefix + former in state and prefix + now not in state:
            state[prefix + now], is_changed = state.pop(prefix + former), True
    for name, reshard in formerly_split(layer).items():
        if (saved := state.get(prefix + name)) is not None and len(
            saved
        ) == reshard.stored.own_size:
            state[prefix + name], is_changed = reshard.move(saved), True
    return is_changed


def former_parameters(model: Module) -> dict[Parameter, Reshard | None]:
    """All of them, in the former order. A user may have added or wrapped some since the build."""
    position = {module: n for n, module in enumerate(model.modules())}
    places: dict[Parameter, tuple[int, int]] = {}
    for module in position:
        for parameter in module.parameters(recurse=False):
            places.setdefault(parameter, (position[module], 0))
    shards: dict[Parameter, Reshard] = {}
    for _, layer in layers_of(model):
        parameters = dict(layer.named_parameters())
        for n, (former, now) in enumerate(renamed(layer).items()):
            owner = EXPERTS if former.startswith(EXPERTS) else former.rpartition(".")[0]
            if now in parameters:
                places[parameters[now]] = position[layer.get_submodule(owner)], n
        shards |= {parameters[name]: cut for name, cut in formerly_split(layer).items()}
    return {
        parameter: shards.get(parameter) for parameter in sorted(places, key=places.__getitem__)
    }
