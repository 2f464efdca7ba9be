"""Models with recurrent layers, and stand-ins for their kernels, which go token by token."""

import sys
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from importlib.util import find_spec
from itertools import compress, count, pairwise
from unittest import mock

import torch
import torch.nn.functional as F
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.torch_norm import WrappedTorchNorm
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint

from mindspeed_tp.backends import current_backend
from mindspeed_tp.layers.sharded import config_with
from mindspeed_tp_patches.engine.versions import Releases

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
SPARSE = {
    "experimental_attention_variant": "dsa",
    "dsa_indexer_n_heads": 3,
    "dsa_indexer_head_dim": 8,
    "dsa_indexer_topk": 5,
    "dsa_indexer_loss_coeff": 1.0,
    "transformer_impl": "transformer_engine",
}
if Releases(since="0.21").hold():  # It would round them to bf16.
    SPARSE["dsa_indexer_weights_proj_output_dtype"] = "fp32"
    SPARSE["dsa_indexer_weights_proj_use_quantization"] = False
#: The vectors that a mixer draws from its rank's own random stream.
DRAWN_BY_RANK = ("A_log", "dt_bias", "conv1d.bias", "conv1d_bias")


def block_spec(config, te_spec, vp_stage):
    from megatron.core.models.gpt import experimental_attention_variant_module_specs as specs
    from megatron.core.ssm.gated_delta_net import GatedDeltaNet, GatedDeltaNetSubmodules

    if config.experimental_attention_variant == "dsa" and Releases(before="0.18").hold():
        # Megatron has the attention's spec, but leaves it to the user to put that in a block.
        plain = config_with(config, experimental_attention_variant=None)
        block = get_gpt_decoder_block_spec(plain, True, config.normalization, vp_stage=vp_stage)
        attention = specs.get_dsa_module_spec_for_backend(
            config, specs._get_backend_spec_provider(config)
        )
        for layer in block.layer_specs:
            layer.submodules.self_attention = attention
        return block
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


def causal_conv1d_fn(x, weight, bias=None, seq_idx=None, *, activation=None):
    assert x.stride(1) == 1 and x.size(1) % 8 == 0, "It needs channels last, in multiples of 8."
    return causal_conv1d(x.mT, weight, bias, activation=activation, cu_seqlens=_bounds(seq_idx))[
        0
    ].mT


def _bounds(seq_idx):
    if seq_idx is None:
        return None
    assert seq_idx.dtype == torch.int32 and seq_idx.dim() == 2
    return F.pad(seq_idx[0].bincount().cumsum(0), (1, 0))


def mamba_chunk_scan_combined(
    x, dt, A, B, C, chunk_size, D=None, z=None, dt_bias=None, *, seq_idx=None, dt_softplus=False
):
    heads, groups = x.size(2), B.size(2)
    assert heads % groups == 0 and B.shape == C.shape and z.shape == x.shape and dt_softplus
    assert dt.shape == x.shape[:3] and A.shape == (heads,) and D.shape in (A.shape, x.shape[2:])
    B, C = (each.repeat_interleave(heads // groups, dim=2) for each in (B, C))

    def recur(*inputs):
        state, outputs = 0, []
        for x, dt, b, c in zip(*(each.float().unbind(1) for each in inputs), strict=True):
            step = F.softplus(dt + dt_bias)[..., None, None]
            state = state * (step * A[:, None, None]).exp() + step * x[..., None] * b[..., None, :]
            outputs.append((state * c[..., None, :]).sum(-1) + x * D.view(heads, -1))
        return torch.stack(outputs, dim=1)

    return (_by_document(recur, _bounds(seq_idx), x, dt, B, C) * F.silu(z.float())).to(x.dtype)


def mamba_split_conv1d_scan_combined(
    zxbcdt,
    conv1d_weight,
    conv1d_bias,
    dt_bias,
    A,
    D,
    chunk_size,
    *,
    seq_idx=None,
    activation="silu",
    headdim=None,
    ngroups=1,
    norm_before_gate=True,
):
    heads, size = D.shape if D.dim() == 2 else (len(D), headdim)
    inner, shared = heads * size, (len(conv1d_weight) - heads * size) // 2
    z, convolved, dt = zxbcdt.split([inner, inner + 2 * shared, heads], dim=-1)
    options = {"activation": activation, "cu_seqlens": _bounds(seq_idx)}
    convolved, _ = causal_conv1d(convolved, conv1d_weight, conv1d_bias, **options)
    x, B, C = convolved.split([inner, shared, shared], dim=-1)
    x, z = (each.unflatten(-1, (heads, size)) for each in (x, z))
    B, C = (each.unflatten(-1, (ngroups, -1)) for each in (B, C))
    options = {"seq_idx": seq_idx, "dt_softplus": True}
    return mamba_chunk_scan_combined(x, dt, A, B, C, chunk_size, D, z, dt_bias, **options).flatten(
        2
    )


class ExtendedRMSNorm(torch.nn.Module):
    """Megatron's subclass of mamba_ssm's norm, which it cannot define without that package."""

    def __init__(self, hidden_size, eps, group_size, norm_before_gate, device, dtype):
        super().__init__()
        self.eps, self.group_size = eps, group_size
        self.weight = torch.nn.Parameter(torch.ones(hidden_size, dtype=dtype))

    def forward(self, x):
        groups = x.float().unflatten(-1, (-1, self.group_size))
        normed = groups / (groups.square().mean(-1, keepdim=True) + self.eps).sqrt()
        return (normed.flatten(-2) * self.weight).to(x.dtype)

    def sharded_state_dict(self, prefix="", sharded_offsets=(), metadata=None):
        state = self.state_dict(keep_vars=True)
        return make_sharded_tensors_for_checkpoint(state, prefix, {"weight": 0}, sharded_offsets)


def rotate_activation(x):
    """Megatron's call of fast_hadamard_transform, but for any type of tensor."""
    matrix = x.new_ones(1, 1)
    while len(matrix) < x.size(-1):
        matrix = torch.kron(x.new_tensor([[1, 1], [1, -1]]), matrix)
    return x @ matrix * x.size(-1) ** -0.5


def mamba(case, config, stock, options):
    """The `Case.kind` of a hybrid, whose `model` has the pattern."""
    from megatron.core.models.mamba import MambaModel
    from megatron.core.models.mamba.mamba_layer_specs import mamba_stack_spec

    name = "hybrid_override_pattern" if Releases(before="0.17").hold() else "hybrid_layer_pattern"
    options[name] = options.pop("pattern")
    sizes = {"vocab_size": case.vocabulary, "max_sequence_length": max(case.lengths)}
    if options.get("vp_stage") is None:
        options.pop("vp_stage", None)
    return MambaModel(config, mamba_stack_spec=mamba_stack_spec, **sizes, **options)


def needs_kernels(case, parallel):
    """Whether it needs the stand-ins. In bf16, a GPU runs the real kernels if it has them."""
    variant = case.config.get("experimental_attention_variant")
    variant = "mamba" if "pattern" in case.model else variant
    package = {"mamba": "mamba_ssm", "gated_delta_net": "fla"}.get(variant)
    has_real = package and current_backend().device == "cuda" and find_spec(package)
    if has_real and case.config.get("bf16"):
        return False
    return variant and (parallel.stock or parallel.kernels)


@contextmanager
def kernels():
    """Makes Megatron find flash-linear-attention, mamba_ssm, causal-conv1d and a rotation."""
    from megatron.core.ssm import gated_delta_net
    from megatron.core.transformer.experimental_attention_variant import dsa

    of_fla = {each.__name__: each for each in (l2norm, causal_conv1d, chunk_gated_delta_rule)}
    of_mamba = causal_conv1d_fn, mamba_chunk_scan_combined, mamba_split_conv1d_scan_combined
    of_mamba = {each.__name__: each for each in (*of_mamba, ExtendedRMSNorm)}
    package = gated_delta_net.__name__
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(dsa, "rotate_activation", rotate_activation))
        for module in [each for name, each in sys.modules.items() if name.startswith(package)]:
            names = vars(module).keys() & {*of_fla, "HAVE_FLA"} | {"l2norm"}
            values = {name: of_fla.get(name, True) for name in names}
            stack.enter_context(mock.patch.multiple(module, create=True, **values))
        if find_spec("triton"):  # Without it, Megatron 0.16 cannot import its Mamba.
            from megatron.core.ssm import mamba_mixer

            found = mock.patch.multiple(mamba_mixer, create=True, HAVE_MAMBA_SSM=True, **of_mamba)
            stack.enter_context(found)
        yield
