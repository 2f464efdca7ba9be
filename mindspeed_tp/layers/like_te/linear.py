"""Stand-ins for TE's `LayerNormColumnParallelLinear` and for its replicated linear."""

from __future__ import annotations

from typing import Any

import torch
from megatron.core.tensor_parallel.layers import ColumnParallelLinear
from megatron.core.transformer import MegatronModule, TransformerConfig
from torch import Tensor
from torch.nn import Parameter

from mindspeed_tp.layers.initialization import InitMethod, reset_parameters
from mindspeed_tp.layers.linear import UnalignedColumnParallelLinear
from mindspeed_tp.ops import norm
from mindspeed_tp.ops.gemm import column_gemm


def new_parameter(config: TransformerConfig, *shape: int) -> Any:
    """Returns a parameter of zeros, with the device and dtype that Megatron would give it."""
    device = "cpu" if config.use_cpu_initialization else torch.cuda.current_device()
    if config.init_model_with_meta_device:
        device = "meta"
    return Parameter(torch.zeros(shape, dtype=config.params_dtype, device=device))


class LikeMegatronsLinears:
    """A mixin for the `_extra_state` key of their checkpoints, and for what a schedule calls."""

    #: Offloading sets this on TE's linears, which would otherwise save a quantized copy.
    save_original_input = True

    def backward_dw(self) -> None: ...

    def get_extra_state(self) -> None: ...

    def set_extra_state(self, state: object) -> None: ...


class NormFirst:
    """A mixin that normalizes the input of a column-parallel linear."""

    config: TransformerConfig
    weight: Any
    _parameters: dict[str, Any]

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        config, width = self.config, self.weight.size(1)
        self.eps, self.normalization = config.layernorm_epsilon, config.normalization
        self.zero_centered_gamma = config.layernorm_zero_centered_gamma
        if self.normalization not in ("LayerNorm", "RMSNorm"):
            raise ValueError(f"normalization is {self.normalization!r}. Use LayerNorm or RMSNorm.")
        of_linear = dict(self._parameters)
        self._parameters.clear()  # Per-rank checkpoints go by order, and TE's norm is first.
        self.layer_norm_weight = new_parameter(config, width)
        self.layer_norm_weight.data.fill_(not self.zero_centered_gamma)
        has_bias = self.normalization == "LayerNorm"
        self.layer_norm_bias = new_parameter(config, width) if has_bias else None
        for parameter in self._parameters.values():
            # Each rank sees some of the tokens; Megatron sums the gradients that carry this mark.
            parameter.sequence_parallel = config.sequence_parallel
        self._parameters.update(of_linear)

    def normalize(self, input_: Tensor) -> Tensor:
        weight, bias = self.layer_norm_weight, self.layer_norm_bias
        if self.config.fp32_residual_connection:
            input_ = input_.to(weight.dtype)
        if bias is None:
            return norm.rms_norm(input_, weight, self.eps, self.zero_centered_gamma)
        return norm.layer_norm(input_, weight, bias, self.eps, self.zero_centered_gamma)

    def forward(self, input_: Tensor, *args: Any, **options: Any) -> tuple[Tensor, Tensor | None]:
        return super().forward(self.normalize(input_), *args, **options)  # type: ignore[misc]


class LayerNormColumnParallelLinear(NormFirst, ColumnParallelLinear):
    """A norm and stock's column-parallel linear, for equal shards."""


class UnalignedLayerNormColumnParallelLinear(NormFirst, UnalignedColumnParallelLinear):
    """A norm and a column-parallel linear, for shards of any size."""


class ReplicatedLinear(LikeMegatronsLinears, MegatronModule):
    """Stands in for a `TELinear` in the mode `duplicated`: every rank has the whole weight."""

    parallel_mode = "duplicated"

    def __init__(
        self,
        input_size: int,
        output_size: int,
        *,
        config: TransformerConfig,
        init_method: InitMethod,
        parallel_mode: str | None,
        bias: bool,
        skip_bias_add: bool = False,
        **_: object,
    ) -> None:
        if (bias and skip_bias_add) or parallel_mode != "duplicated":
            raise ValueError(
                "Without TE, TELinear needs parallel_mode='duplicated', and adds its own bias."
            )
        super().__init__(config)
        self.weight = new_parameter(config, output_size, input_size)
        self.bias = new_parameter(config, output_size) if bias else None
        for parameter in self._parameters.values():
            vars(parameter).update(allreduce=True, sequence_parallel=config.sequence_parallel)
        reset_parameters(self, init_method)

    def forward(self, x: Tensor) -> tuple[Tensor, None]:
        fusion = self.config.gradient_accumulation_fusion
        return column_gemm(x, self.weight, self.bias, None, None, fusion), None
