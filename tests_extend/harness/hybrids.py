"""Models with recurrent layers, and stand-ins for their kernels, which go token by token."""

import sys
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import compress, count, pairwise
from unittest import mock

import torch
import torch.nn.functional as F
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.torch_norm import WrappedTorchNorm

from mindspeed_tp.layers.sharded import config_with

GDN = {
    "experimental_attention_variant": "gated_delta_net",
    "linear_attention_freq": 2,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 4,
    "linear_value_head_dim": 6,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "transformer_impl": "transformer_engine",
}


def block_spec(config, te_spec, vp_stage):
    from megatron.core.models.gpt import experimental_attention_variant_module_specs as specs
    from megatron.core.ssm.gated_delta_net import GatedDeltaNet, GatedDeltaNetSubmodules

    if te_spec:
        return specs.get_transformer_block_with_experimental_attention_variant_spec(
            config, vp_stage
        )
    # Without TE, the oracle is made of stock's local layers.
    plain = config_with(config, experimental_attention_variant=None, transformer_impl="local")
    block = get_gpt_decoder_block_spec(plain, False, config.normalization)
    parts = GatedDeltaNetSubmodules(ColumnParallelLinear, WrappedTorchNorm, RowParallelLinear)
    for number in compress(count(), specs.get_linear_attention_pattern(config)):
        layer = block.layer_specs[number]
        in_place = replace(layer.submodules, self_attention=ModuleSpec(GatedDeltaNet, {}, parts))
        block.layer_specs[number] = replace(layer, submodules=in_place)
    return block


def _by_document(function, cu_seqlens, *inputs):
    if cu_seqlens is None:
        return function(*inputs)
    assert len(inputs[0]) == 1, "FLA takes documents only in a batch of 1."
    assert cu_seqlens[-1] == inputs[0].size(1)
    runs = (slice(*bounds) for bounds in pairwise(cu_seqlens.tolist()))
    return torch.cat([function(*(each[:, run] for each in inputs)) for run in runs], dim=1)


def l2norm(x, eps=1e-6):
    return (x.float() * (x.float().square().sum(-1, keepdim=True) + eps).rsqrt()).to(x.dtype)


def causal_conv1d(
    x,
    weight=None,
    bias=None,
    residual=None,
    initial_state=None,
    output_final_state=False,
    activation=None,
    backend="triton",
    cu_seqlens=None,
):
    assert activation in ("silu", "swish") and residual is None and initial_state is None

    def convolve(x):
        padded = F.pad(x.mT, (weight.size(1) - 1, 0))
        return F.silu(F.conv1d(padded, weight[:, None], bias, groups=len(weight))).mT

    return _by_document(convolve, cu_seqlens, x), None


def chunk_gated_delta_rule(
    q,
    k,
    v,
    g,
    beta,
    scale=None,
    initial_state=None,
    output_final_state=False,
    use_qk_l2norm_in_kernel=False,
    *,
    cu_seqlens=None,
):
    assert q.shape == k.shape and beta.shape == g.shape == v.shape[:3] == q.shape[:3]
    assert q.dtype == k.dtype == v.dtype and scale is None and initial_state is None
    if use_qk_l2norm_in_kernel:
        q, k = l2norm(q), l2norm(k)

    def recur(*inputs):
        state, outputs = 0, []
        for q, k, v, g, beta in zip(*(each.float().unbind(1) for each in inputs), strict=True):
            state = state * g.exp()[..., None, None]
            error = v - (state * k[..., None]).sum(-2)
            state = state + k[..., None] * (beta[..., None] * error)[..., None, :]
            outputs.append((state * q[..., None]).sum(-2) * q.size(-1) ** -0.5)
        return torch.stack(outputs, dim=1)

    return _by_document(recur, cu_seqlens, q, k, v, g, beta).to(v.dtype), None


def needs_kernels(case, parallel):
    is_hybrid = case.config.get("experimental_attention_variant")
    return is_hybrid and (parallel.stock or parallel.kernels)


@contextmanager
def kernels():
    """Makes Megatron find flash-linear-attention, in each module that has imported from it."""
    import megatron.core.ssm.gated_delta_net as package

    of_fla = {each.__name__: each for each in (l2norm, causal_conv1d, chunk_gated_delta_rule)}
    with ExitStack() as stack:
        for module in [m for name, m in sys.modules.items() if name.startswith(package.__name__)]:
            names = vars(module).keys() & {*of_fla, "HAVE_FLA"} | {"l2norm"}
            values = {name: of_fla.get(name, True) for name in names}
            stack.enter_context(mock.patch.multiple(module, create=True, **values))
        yield
