"""Takes a sharded model's tensors apart and together again, for comparison with one rank."""

import re

import torch
from megatron.core import parallel_state
from megatron.core.utils import unwrap_model

from mindspeed_tp.layers.parameters import spec_of
from mindspeed_tp.layers.quantized import plain
from mindspeed_tp.layers.shard_spec import strided
from mindspeed_tp.layout import Split
from tests_extend.harness.user_programs import WRAPPED

_OF_MIXERS = (".in_proj.", ".conv1d", ".A_log", ".dt_bias", ".mixer.D", ".mixer.norm.")
_LOCAL_NAMES = {
    r"self_attention\.(linear_qkv|in_proj)\.layer_norm_": "input_layernorm.",
    r"mlp\.linear_fc1\.layer_norm_": "pre_mlp_layernorm.",
    r"linear_(q|kv)_up_proj\.layer_norm_": r"\1_layernorm.",
    r"experts\.(linear_fc.)\.(weight|bias)(\d+)": r"experts.local_experts.\3.\1.\2",
}


def named_shards(chunks):
    """Yields `(name in the one-rank model, parameter, split dimension or None, ranges by rank)`."""
    for model in map(unwrap_model, chunks):
        for name, parameter in model.named_parameters():
            name = name.replace(WRAPPED, "")
            tied = getattr(model, "share_embeddings_and_output_weights", False)
            if name == "output_layer.weight" and tied and getattr(model, "mtp_process", False):
                continue  # Stock allocates it on a later stage, and uses the embedding there.
            owner, ranks = model.get_submodule(name.rpartition(".")[0]), _group_of(name).size()
            if ranks == 1 or not getattr(parameter, "tensor_model_parallel", False):
                yield _global_name(model, name), parameter, None, None
                continue
            spec = spec_of(parameter)
            is_of_a_mixer = any(part in name for part in _OF_MIXERS)  # Stock marks no sections.
            dim = spec.dim if is_of_a_mixer else parameter.partition_dim
            # Otherwise the oracle goes by stock's own attributes.
            if spec is None or (spec.is_stock and not is_of_a_mixer):
                stride = parameter.partition_stride
                if ".experts." in name:  # TE does not mark these.
                    dim = int("linear_fc2" in name)
                    stride = 2 if owner.config.gated_linear_unit and dim == 0 else 1
                spec = strided(dim, Split((parameter.size(dim) // stride,) * ranks), stride)
            yield _global_name(model, name), parameter, dim, spec.ranges


def _group_of(name):
    if ".experts." in name:
        return parallel_state.get_expert_tensor_parallel_group()
    return parallel_state.get_tensor_model_parallel_group()


def local_name(name):
    """What the local spec calls a parameter of TE's."""
    for pattern, replacement in _LOCAL_NAMES.items():
        name = re.sub(pattern, replacement, name)
    return name


def _global_name(model, name):
    name = local_name(name)
    if name == "output_layer.weight" and model.share_embeddings_and_output_weights:
        return "embedding.word_embeddings.weight"
    if expert := re.match(r"(.*)\.experts\.local_experts\.(\d+)", name):
        number = model.get_submodule(expert[1]).local_expert_indices[int(expert[2])]
        name = f"{expert[1]}.experts.local_experts.{number}{name[expert.end() :]}"
    if layer := re.match(r"(\w+coder\.layers)\.\d+", name):
        number = model.get_submodule(layer[0]).layer_number - 1
        return f"{layer[1]}.{number}{name[layer.end() :]}"
    return name


def whole_shape(parameter, dim, partition):
    return [_total(partition) if i == dim else n for i, n in enumerate(parameter.shape)]


def _total(partition):
    return sum(len(rows) for ranges in partition for rows in ranges)


def own_part(whole, dim, partition, name=""):
    if dim is None:
        return whole
    ranges = partition[_group_of(name).rank()]
    return torch.cat([whole.narrow(dim, rows.start, len(rows)) for rows in ranges], dim)


def snapshot(chunks, read=lambda parameter: parameter):
    """On a rank: what `read` gives for each parameter, and where in the whole tensor it belongs."""
    expert_biases = [
        (_global_name(model, name.replace(WRAPPED, "")), buffer, None, None)
        for model in map(unwrap_model, chunks)
        for name, buffer in model.named_buffers()
        if name.endswith("expert_bias")
    ]
    return [
        (name, _to_wire(tensor), dim, partition, _group_of(name).rank())
        for name, parameter, dim, partition in (*named_shards(chunks), *expert_biases)
        if (tensor := read(parameter)) is not None
    ]


def _to_wire(tensor):
    """NumPy pickles far faster than torch, and float64 holds every other type exactly."""
    return plain(tensor).detach().cpu().double().numpy().copy()


def assemble(snapshots):
    """The whole tensors. Fails if a row is missing, or if two replicas differ in any bit."""
    whole = {}
    for name, array, dim, partition, rank in (entry for each in snapshots for entry in each):
        tensor = torch.from_numpy(array)
        shape = whole_shape(tensor, dim, partition)
        target = whole.setdefault(name, tensor.new_full(shape, torch.nan))
        pieces = [(target, tensor)]
        if dim is not None:
            ranges = partition[rank]
            slots = [target.narrow(dim, rows.start, len(rows)) for rows in ranges]
            pieces = zip(slots, tensor.split([len(rows) for rows in ranges], dim), strict=True)
        for slot, piece in pieces:
            assert slot.isnan().all() or torch.equal(slot, piece), f"replicas of {name} differ"
            slot.copy_(piece)
    for name, tensor in whole.items():
        assert not tensor.isnan().any(), f"{name} has missing or NaN entries"
    return whole
