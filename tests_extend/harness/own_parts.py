"""Classes for a spec, as users and frameworks write them for stock's equal shards."""

from dataclasses import dataclass

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.models.gpt.gpt_model import GPTModel
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.spec_utils import build_module
from megatron.core.utils import divide

from mindspeed_tp.layers.sharded import config_with


def _per_rank(number):
    return divide(number, parallel_state.get_tensor_model_parallel_world_size())


class OverAllHeads(torch.nn.Module):
    def __init__(self, config, hidden_size, eps):
        super().__init__()
        self.features = config.num_attention_heads * hidden_size

    def forward(self, x):
        squares = x.square().sum(dim=(-2, -1), keepdim=True)
        squares = tensor_parallel.reduce_from_tensor_model_parallel_region(squares)
        squares = tensor_parallel.copy_to_tensor_model_parallel_region(squares)
        return x * torch.rsqrt(squares / self.features)


class Factory:
    def __new__(cls, **options):
        return OverAllHeads(**options)


class ForEachHead(OverAllHeads):
    normalizes_each_head = True

    def forward(self, x):
        return x * torch.rsqrt(x.square().sum(dim=-1, keepdim=True) / self.features)


class SplitNorm(torch.nn.Module):
    """It has a weight for each of its rank's features, and keeps the group that it was built on."""

    def __init__(self, config, hidden_size, eps):
        super().__init__()
        self.group = parallel_state.get_tensor_model_parallel_group()
        heads = divide(config.num_attention_heads, config.tensor_model_parallel_size)
        self.weight = torch.nn.Parameter(torch.ones(heads * hidden_size))
        tensor_parallel.set_tensor_model_parallel_attributes(self.weight, True, 0, 1)

    def forward(self, x):
        torch.distributed.all_reduce(total := torch.ones(1, device=x.device), group=self.group)
        variance = x.square().mean(dim=(-2, -1), keepdim=True) / total
        return x * variance.rsqrt() * self.weight.view(x.shape[-2:])


class OwnQueries(SelfAttention):
    def get_query_key_value_tensors(self, *args, **kwargs):
        query, *others = super().get_query_key_value_tensors(*args, **kwargs)
        return 1.5 * query, *others


class OwnConstructor(OwnQueries):
    """It skips the constructor of `SelfAttention`, as ms-swift's Qwen3-Next does."""

    def __init__(self, config, submodules, **options):
        super(SelfAttention, self).__init__(config, submodules, attention_type="self", **options)
        sizes = config.hidden_size, self.query_projection_size + 2 * self.kv_projection_size
        options = {"config": config, "init_method": config.init_method, "is_expert": False}
        options |= {"gather_output": False, "bias": False, "skip_bias_add": False}
        self.linear_qkv = build_module(submodules.linear_qkv, *sizes, **options)
        self.q_layernorm = self.k_layernorm = None


class OwnRows(SelfAttention):
    """Its rows run `k v q q q`, and one weight of its own scales the keys of all groups."""

    def __init__(self, config, *args, **options):
        super().__init__(config, *args, **options)
        self.key_scale = torch.nn.Parameter(torch.ones(self.kv_projection_size))
        self.key_scale.average_gradients_across_tp_domain = True

    def get_query_key_value_tensors(self, hidden_states, *args, **kwargs):
        size, (fused, _) = self.hidden_size_per_attention_head, self.linear_qkv(hidden_states)
        groups = fused.view(*fused.shape[:2], self.num_query_groups_per_partition, -1, size)
        key = tensor_parallel.gather_from_tensor_model_parallel_region(
            groups[:, :, :, 0].flatten(2)
        )
        key = tensor_parallel.scatter_to_tensor_model_parallel_region(key * self.key_scale)
        query, value = groups[:, :, :, 2:].flatten(2, 3), groups[:, :, :, 1]
        return query.contiguous(), key.unflatten(2, (-1, size)), value.contiguous()


class OtherHeadsByLayer(OwnQueries):
    """Its even layers have one KV group, as Gemma 4's global layers do."""

    def __init__(self, config, layer_number, **options):
        if layer_number % 2 == 0:
            config = config_with(config, num_query_groups=1)
        super().__init__(config, layer_number=layer_number, **options)


class ReadsItsInput(SelfAttention):
    def get_query_key_value_tensors(self, hidden_states, *args, **kwargs):
        query, *others = super().get_query_key_value_tensors(hidden_states, *args, **kwargs)
        return query * hidden_states.mean(), *others


class LateNorm(SelfAttention):
    def __init__(self, config, **options):
        super().__init__(config, **options)
        self.q_layernorm = OverAllHeads(config, config.kv_channels, 0.0)


class Gated(SelfAttention):
    def __init__(self, config, **options):
        super().__init__(config, **options)
        sizes = config.hidden_size, self.query_projection_size
        options = {"config": config, "init_method": config.init_method}
        self.gate = tensor_parallel.ColumnParallelLinear(*sizes, **options)
        self.linear_proj.register_forward_pre_hook(lambda _, inputs: inputs[0] * self.gates)

    def forward(self, hidden_states, **options):
        self.gates = self.gate(hidden_states)[0].sigmoid()
        return super().forward(hidden_states, **options)


class GatedWithOwnQueries(Gated, OwnQueries):
    pass


def scaled_core(base):
    class OwnCore(base):
        def __init__(self, config, *args, **options):
            super().__init__(config_with(config, window_size=(4, 0)), *args, **options)
            self.factor = config.num_attention_heads / 6

        def forward(self, query, *args, **kwargs):
            return super().forward(self.factor * query, *args, **kwargs)

    return OwnCore


class PlainCore(MegatronModule):
    """No subclass of Megatron's, as in Gemma 2."""

    def __init__(self, config, **_):
        super().__init__(config)
        self.num_attention_heads_per_partition = _per_rank(config.num_attention_heads)
        self.num_query_groups_per_partition = _per_rank(config.num_query_groups)

    def forward(self, query, key, value, *args, **kwargs):
        copies = self.num_attention_heads_per_partition // self.num_query_groups_per_partition
        key, value = (each.repeat_interleave(copies, dim=2) for each in (key, value))
        logits = self.changed(torch.einsum("qbhd,kbhd->bhqk", query, key))
        future = torch.ones_like(logits, dtype=torch.bool).triu(1)
        weights = logits.masked_fill(future, -torch.inf).softmax(-1)
        return torch.einsum("bhqk,kbhd->qbhd", weights, value).flatten(2)

    def changed(self, logits):
        return logits.tanh()


class CoreWithSlopes(PlainCore):
    def __init__(self, config, **options):
        super().__init__(config, **options)
        self.first_head = _first_head(self)


class CoreWithLateSlopes(PlainCore):
    def changed(self, logits):
        return logits * (_first_head(self) + torch.arange(logits.size(1)))[:, None, None]


def _first_head(core):
    return parallel_state.get_tensor_model_parallel_rank() * core.num_attention_heads_per_partition


class CoreWithSinks(PlainCore):
    def __init__(self, config, **options):
        super().__init__(config, **options)
        self.sinks = torch.nn.Parameter(torch.zeros(self.num_attention_heads_per_partition))


def with_a_scale(base):
    """Like Gemma's, it adds a replicated weight after the sum over the ranks."""

    class Scaled(base):
        def __init__(self, input_size, output_size, *, config, **options):
            super().__init__(input_size, output_size, config=config, **options)
            self.scale = torch.nn.Parameter(torch.full((output_size,), input_size / 50))
            self.scale.sequence_parallel = config.sequence_parallel

        def forward(self, x):
            output, bias = super().forward(x)
            return output * self.scale, bias

    return Scaled


def with_an_activation(base):
    class Bent(base):
        def forward(self, x):
            output, bias = super().forward(x)
            return output + output.sin(), bias

    return Bent


def with_a_split_scale(base):
    class Scaled(base):
        def __init__(self, *args, **options):
            super().__init__(*args, **options)
            self.scale = torch.nn.Parameter(torch.ones(len(self.weight)))
            tensor_parallel.set_tensor_model_parallel_attributes(self.scale, True, 0, 1)

    return Scaled


ATTENTION = "self_attention"
#: Each entry gives places in a layer's spec a class, or a function that subclasses the one there.
PARTS = {
    "norm": {"q_layernorm": OverAllHeads},
    "factory": {"q_layernorm": Factory},
    "norm for each head": {"q_layernorm": ForEachHead},
    "split norm": {"q_layernorm": SplitNorm},
    "method": {ATTENTION: OwnQueries},
    "constructor": {ATTENTION: OwnConstructor},
    "own rows": {ATTENTION: OwnRows},
    "other heads by layer": {ATTENTION: OtherHeadsByLayer},
    "reads its input": {ATTENTION: ReadsItsInput},
    "late norm": {ATTENTION: LateNorm},
    "gate": {ATTENTION: Gated},
    "gate and method": {ATTENTION: GatedWithOwnQueries},
    "core": {"core_attention": scaled_core},
    "plain core": {"core_attention": PlainCore},
    "slopes": {"core_attention": CoreWithSlopes},
    "late slopes": {"core_attention": CoreWithLateSlopes},
    "sinks": {"core_attention": CoreWithSinks},
    "linears": dict.fromkeys(["linear_proj", "linear_fc2"], with_a_scale)
    | dict.fromkeys(["linear_qkv", "linear_fc1"], with_an_activation),
    "split scale": {"linear_fc1": with_a_split_scale},
}
PARTS["all"] = PARTS["linears"] | PARTS["core"] | PARTS["own rows"]


@dataclass(frozen=True)
class With:
    """The `Case.kind` of a GPT that has one entry of `PARTS`."""

    part: str

    def __call__(self, case, config, stock, options):
        make = gpt_layer_specs.get_gpt_layer_local_spec
        if case.te_spec:
            make = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec
        spec = make(qk_layernorm=config.qk_layernorm)
        attention, mlp = spec.submodules.self_attention, spec.submodules.mlp
        of_mlp = mlp.keywords["submodules"] if hasattr(mlp, "keywords") else mlp.submodules
        for name, kind in PARTS[self.part].items():
            holder = of_mlp if name.startswith("linear_fc") else attention.submodules
            holder, name = (attention, "module") if name == ATTENTION else (holder, name)
            setattr(holder, name, kind if isinstance(kind, type) else kind(getattr(holder, name)))
        return GPTModel(config, spec, case.vocabulary, max(case.lengths), **options)
