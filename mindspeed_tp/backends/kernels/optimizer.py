"""A gradient norm and an AdamW step that need no host sync."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

_OTHER_ALGORITHMS = ("amsgrad", "maximize", "fused", "capturable", "differentiable")


def joint_norm(tensors: Sequence[Tensor]) -> Tensor:
    """Returns the L2 norm of all the tensors' elements, as float32 of shape `[1]`."""
    norms = torch._foreach_norm([each for each in tensors if each.numel()] or [tensors[0].sum()])
    return torch.linalg.vector_norm(torch.stack(norms).float()).view(1)


class FusedAdamW(torch.optim.AdamW):
    """A fused AdamW with the plain one's state, so that each loads the other's checkpoints.

    torch's own `fused=True` counts steps on the device, and writes that choice into checkpoints.
    """

    @classmethod
    def take_over(cls, optimizer: object) -> None:
        """Turns a plain AdamW into this class in place. Any other optimizer is left as it is."""
        if type(optimizer) is not torch.optim.AdamW:
            return
        for group in optimizer.param_groups:
            if any(group[name] for name in _OTHER_ALGORITHMS) or torch.is_tensor(group["lr"]):
                return
        optimizer.__class__ = cls
        optimizer._patch_step_function()  # so that step hooks run

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            by_step = defaultdict(list)
            for parameter in group["params"]:
                if parameter.grad is not None:
                    by_step[self._count_step(parameter)].append(parameter)
            for step, parameters in by_step.items():
                if not_empty := [each for each in parameters if each.numel()]:
                    self._update(not_empty, step, group)
        return loss

    def _count_step(self, parameter: Tensor) -> int:
        state = self.state[parameter]
        if not state:
            state["step"] = 0
            state["exp_avg"] = torch.zeros_like(parameter)
            state["exp_avg_sq"] = torch.zeros_like(parameter)
        step = int(state.get("step", 0)) + 1
        state["step"] = torch.tensor(float(step), device="cpu")
        return step

    def _update(self, parameters: list[Tensor], step: int, group: dict[str, Any]) -> None:
        torch._fused_adamw_(
            parameters,
            [each.grad for each in parameters],  # type: ignore[misc]
            [self.state[each]["exp_avg"] for each in parameters],
            [self.state[each]["exp_avg_sq"] for each in parameters],
            [],
            [parameters[0].new_full((), step, dtype=torch.float32)] * len(parameters),
            lr=group["lr"],
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            amsgrad=False,
            maximize=False,
        )
