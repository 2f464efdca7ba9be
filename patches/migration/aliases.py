"""The former attribute paths of parameters that TE's shape has moved."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.transformer_layer import TransformerLayer
from torch.nn import Module, ModuleDict, ModuleList, Parameter

from mindspeed_tp_patches.migration import names


class _Alias(Module):
    """Stands where a module stood whose parameters now belong to another one."""

    def lead_to(self, owner: Module, attributes: dict[str, str]) -> Module:
        # Not as a child, which would list the parameters twice in the model.
        vars(self)["moved"] = {name: (owner, there) for name, there in attributes.items()}
        return self

    def _moved(self) -> dict[str, tuple[Module, str]]:
        return vars(self).get("moved", {})

    def __getattr__(self, name: str) -> Any:
        place = self._moved().get(name)
        return getattr(*place) if place else super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        place = self._moved().get(name)
        return setattr(*place, value) if place else super().__setattr__(name, value)

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        """Only for those who ask this module. A walk over all modules finds them at their owner."""
        if not recurse:
            return
        prefix += "." if prefix else ""
        for name, place in self._moved().items():
            if isinstance(parameter := getattr(*place, None), Parameter):
                yield prefix + name, parameter
        for name, child in self.named_children():
            yield from child.named_parameters(prefix + name)


class FusedIntoNextLinear(_Alias, IdentityOp):
    pass


class GroupedExpert(_Alias, ModuleDict):
    pass


class GroupedExperts(_Alias, ModuleList):
    pass


def add_to(layer: TransformerLayer) -> None:
    of_norm = {"weight": "layer_norm_weight", "bias": "layer_norm_bias", "eps": "eps"}
    for norm, linear in names.fused_norms(layer).items():
        parent, _, name = norm.rpartition(".")
        alias = FusedIntoNextLinear().lead_to(layer.get_submodule(linear), of_norm)
        setattr(layer.get_submodule(parent), name, alias)
    if count := names.grouped_experts(layer):
        experts = layer.get_submodule(names.EXPERTS)
        vars(experts)["local_experts"] = GroupedExperts(_expert(experts, n) for n in range(count))


def _expert(experts: Module, number: int) -> Module:
    attributes = {kind: f"{kind}{number}" for kind in names.KINDS}
    return GroupedExpert(
        {name: _Alias().lead_to(getattr(experts, name), attributes) for name in names.LINEARS}
    )
