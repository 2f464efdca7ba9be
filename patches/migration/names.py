"""For a model in TE's shape: each parameter's former name, place and cut."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.transformer_layer import TransformerLayer
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn import Module, Parameter

from mindspeed_tp.layers.holdings import Holding
from mindspeed_tp.layout import Partition, Split
from mindspeed_tp_patches.policy import modules

#: In a layer, each norm that TE fuses into the linear after it.
FUSED_NORMS = {
    "input_layernorm": "self_attention.linear_qkv",
    "self_attention.q_layernorm": "self_attention.linear_q_up_proj",
    "self_attention.kv_layernorm": "self_attention.linear_kv_up_proj",
    "pre_mlp_layernorm": "mlp.linear_fc1",
}
EXPERTS = "mlp.experts"
LINEARS, KINDS = ("linear_fc1", "linear_fc2"), ("weight", "bias")


class Shards(NamedTuple):
    """How the rows of a parameter that is now whole, or cut otherwise, were cut."""

    split: Split
    group: ProcessGroup
    #: This rank's rows now, unless it has them all.
    kept: range | None = None

    @property
    def own_rows(self) -> int:
        return self.split.sizes[self.group.rank()]

    def gather(self, own: Tensor) -> Tensor:
        """All ranks of the group call it."""
        whole = Holding(0, Partition.of(self.split), self.group).gather(own)
        return whole if self.kept is None else whole[self.kept.start : self.kept.stop].clone()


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


def formerly_split(layer: TransformerLayer) -> dict[str, Shards]:
    """Latent attention's down-projections, where every rank has them whole."""
    attention, found = layer.self_attention, {}
    decision = modules.unaligned_decision(attention)
    for name in ("linear_q_down_proj", "linear_kv_down_proj"):
        weight = getattr(_part(attention, name), "weight", None)
        if weight is None or getattr(weight, "tensor_model_parallel", False):
            continue
        rows, ranks = len(weight), attention.pg_collection.tp.size()
        split = (decision and decision.layout.of_linear(rows, ranks)) or Split.balanced(rows, ranks)
        if ranks > 1:
            found[f"self_attention.{name}.weight"] = Shards(split, attention.pg_collection.tp)
    return found


def has_tes_shape(model: Module) -> bool:
    return any(renamed(layer) or formerly_split(layer) for _, layer in layers_of(model))


def former_parameters(model: Module) -> dict[Parameter, Shards | None]:
    """All of them, in the former order. A user may have added or wrapped some since the build."""
    position = {module: n for n, module in enumerate(model.modules())}
    places: dict[Parameter, tuple[int, int]] = {}
    for module in position:
        for parameter in module.parameters(recurse=False):
            places.setdefault(parameter, (position[module], 0))
    shards: dict[Parameter, Shards] = {}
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
