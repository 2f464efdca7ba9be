"""Maps the parameters of TE's spec to their names, order and splits in the local spec."""

from __future__ import annotations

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
        """Gathers the stored shards, and returns this rank's new one. All ranks must call it."""
        whole = self.stored.gather(stored_shard)
        return self.now.shard(whole) if self.now else whole


def layers_of(model: Module) -> list[TransformerLayer]:
    return [module for module in model.modules() if isinstance(module, TransformerLayer)]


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


def renamed(layer: TransformerLayer) -> dict[str, str]:
    """Maps the local spec's names within a layer to TE's, in the local spec's order."""
    names = {
        f"{norm}.{kind}": f"{linear}.layer_norm_{kind}"
        for norm, linear in fused_norms(layer).items()
        for kind in KINDS
    }
    own_experts = getattr(_part(layer, f"{EXPERTS}.linear_fc1"), "num_gemms", 0)
    return names | {
        f"{EXPERTS}.local_experts.{expert}.{linear}.{kind}": f"{EXPERTS}.{linear}.{kind}{expert}"
        for expert in range(own_experts)
        for linear in LINEARS
        for kind in KINDS
    }


def split_in_local_spec(layer: TransformerLayer) -> dict[str, Reshard]:
    """Returns MLA's down-projections, which the local spec splits and TE's replicates."""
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


def weights_to_te_shape(layer: TransformerLayer, state: dict, prefix: str) -> bool:
    """Renames and gathers a layer's weights in `state`, and returns whether any has changed."""
    is_changed = False
    for local, now in renamed(layer).items():
        if prefix + local in state and prefix + now not in state:
            state[prefix + now], is_changed = state.pop(prefix + local), True
    for name, reshard in split_in_local_spec(layer).items():
        saved = state.get(prefix + name)
        if saved is not None and len(saved) == reshard.stored.own_size:
            state[prefix + name], is_changed = reshard.move(saved), True
    return is_changed


def local_parameters(model: Module) -> dict[Parameter, Reshard | None]:
    """Returns all parameters in the local spec's order, each with its `Reshard` if it needs one."""
    position = {module: n for n, module in enumerate(model.modules())}
    places: dict[Parameter, tuple[int, int]] = {}
    for module in position:
        for parameter in module.parameters(recurse=False):
            places.setdefault(parameter, (position[module], 0))
    reshards: dict[Parameter, Reshard] = {}
    for layer in layers_of(model):
        parameters = dict(layer.named_parameters())
        for n, (local, now) in enumerate(renamed(layer).items()):
            owner = EXPERTS if local.startswith(EXPERTS) else local.rpartition(".")[0]
            if now in parameters:
                places[parameters[now]] = position[layer.get_submodule(owner)], n
        reshards |= {parameters[name]: each for name, each in split_in_local_spec(layer).items()}
    return {each: reshards.get(each) for each in sorted(places, key=places.__getitem__)}
