"""Loads and saves Hugging Face weights in a sharded model. All ranks make these calls together."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Module

from mindspeed_tp.checkpoint import training_flags
from mindspeed_tp.checkpoint.folders import new_folder
from mindspeed_tp.hf import hf_files, hub
from mindspeed_tp.hf.entry import Entry, as_stored
from mindspeed_tp.hf.mapping import Mapping
from mindspeed_tp.hf.model import Source, Template
from mindspeed_tp.hf.tensors import mtp_layers_in, stacked_axes


def gpt_from_hf(source: str | Path, **config_options: Any) -> Any:
    """Returns this rank's part of the model as a Megatron `GPTModel`, loaded and on the device.

    It takes all parallel sizes from Megatron's process groups, and installs the patches if
    needed. `config_options` go to `TransformerConfig`. For an interleaved pipeline it returns
    the list of this rank's chunks. Nemotron-H gives a `HybridModel`. Multi-token prediction is
    built only if `mtp_num_layers` asks for it.
    """
    from mindspeed_tp_patches import install

    install()
    from mindspeed_tp.checkpoint.building import build_gpt

    architecture = Mapping.of(hub.read_json(hub.config_file(str(source)))).architecture
    if depths := config_options.get("mtp_num_layers"):
        # This raises if the files lack those layers.
        Source(source, 1 if config_options.get("mtp_use_repeated_layer") else depths)
        architecture = architecture.with_mtp(depths)
    model = build_gpt(architecture, config_options)
    load_hf(model, source)
    return model


def load_hf(model: Module | Sequence[Module], source: str | Path) -> None:
    """Copies weights into a model or its list of chunks. Call it before making the optimizer."""
    shards = _Shards(model)
    weights = Source(source, mtp_layers_in(shards.shapes))
    weights.mapping.check_fits(shards.shapes, "The model")
    for entry in as_stored(weights.mapping.entries(weights.naming, stored=shards.shapes)):
        if pieces := shards.pieces[entry.key, entry.place]:
            whole = weights.read(entry)
            for piece, region, _ in pieces:
                values = whole[region]
                piece[: len(values)] = values
                piece[len(values) :] = 0  # the vocabulary's padding
    shards.write_back()
    weights.warn_of_left_out_parts()


def save_hf(
    model: Module | Sequence[Module],
    out: str | Path,
    *,
    like: str | Path,
    max_shard_size: int | str = "5GB",
    overwrite: bool = False,
) -> None:
    """Rank 0 writes a folder for `from_pretrained`. `like` gives the config and tokenizer."""
    from megatron.core.models.common.language_module.language_module import LanguageModule

    for chunk in _chunks(model):
        # With this option, other ranks' updates would arrive only in the next forward pass.
        if getattr(getattr(chunk, "ddp_config", None), "overlap_param_gather", False):
            chunk.start_param_sync(force_sync=True)
    shards, limit = _Shards(model), hf_files.parse_size(max_shard_size)

    def write(read: Callable[[Entry], Tensor]) -> None:
        template = Template(like, shards.shapes)
        template.mapping.check_fits(shards.shapes, "The model")
        for part in _chunks(model)[0].modules():
            if isinstance(part, LanguageModule) and hasattr(part, "position_embedding_type"):
                training_flags.check_built(part, template.mapping.architecture)
        with new_folder(out, overwrite, template.inputs) as folder:
            template.write(read, shards.dtypes, folder, limit)

    def request(entry: Entry) -> Tensor:
        return shards.gather(*_broadcast((entry.key, entry.place, entry.shape)))

    # Rank 0 asks for one tensor at a time. It ends with None, or with an error for all to raise.
    if dist.get_rank() == 0:
        try:
            write(request)
        except Exception as error:
            _broadcast(f"{type(error).__name__}: {error}")
            raise
        _broadcast(None)
        return
    while isinstance(message := _broadcast(), tuple):
        shards.gather(*message)
    if message:
        raise RuntimeError(f"Rank 0 could not save the model. {message}")


def _chunks(model: Module | Sequence[Module]) -> list[Any]:
    return list(model) if isinstance(model, (list, tuple)) else [model]


def _broadcast(message: Any = None) -> Any:
    box = [message]
    dist.broadcast_object_list(box, src=0)
    return box[0]


class _Shards:
    """This rank's shards and their places in the whole tensors, from `sharded_state_dict`."""

    def __init__(self, model: Module | Sequence[Module]) -> None:
        from megatron.core import parallel_state
        from megatron.core.dist_checkpointing import dict_utils, mapping
        from megatron.core.utils import unwrap_model

        from mindspeed_tp.layers.quantized import plain

        chunks = _chunks(model)
        replicas = parallel_state.get_data_parallel_group(with_context_parallel=True)
        described = {
            number: unwrap_model(chunk).sharded_state_dict(metadata={"dp_cp_group": replicas})
            for number, chunk in enumerate(chunks)
        }
        #: Each parameter that is stored in FP8, with the plain copy that stands in for it here.
        self._quantized = []
        for entry in dict_utils.nested_values(described):
            parameter = getattr(entry, "data", None)
            if isinstance(parameter, Tensor) and (copy := plain(parameter)) is not parameter:
                self._quantized.append((parameter, copy))
                entry.data = copy
        mapping.apply_factories(described)
        #: By key and place: each local shard, its slices, and whether it is the main replica.
        self.pieces = defaultdict(list)
        local = {}
        for shard in dict_utils.nested_values(described):
            if isinstance(shard, mapping.ShardedTensor):
                stacked = stacked_axes(shard.key)
                data = shard.data.detach()[(0,) * (stacked - shard.prepend_axis_num)]
                starts = shard.global_offset[stacked:]
                region = tuple(slice(a, a + n) for a, n in zip(starts, data.shape, strict=True))
                main = mapping.is_main_replica(shard.replica_id)
                self.pieces[shard.key, shard.global_offset[:stacked]].append((data, region, main))
                local[shard.key] = tuple(shard.global_shape), shard.dtype
        of_all_ranks: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(of_all_ranks, local)
        self.shapes = {key: shape for each in of_all_ranks for key, (shape, _) in each.items()}
        self.dtypes = {key: dtype for each in of_all_ranks for key, (_, dtype) in each.items()}

    def write_back(self) -> None:
        from mindspeed_tp.layers.quantized import assign

        for parameter, copy in self._quantized:
            assign(parameter, copy)

    def gather(self, key: str, place: tuple[int, ...], shape: tuple[int, ...]) -> Tensor:
        """Returns the whole tensor on rank 0, trimmed to `shape`. All ranks must call it."""
        whole = torch.zeros(shape, dtype=self.dtypes[key], device=torch.cuda.current_device())
        for piece, region, main in self.pieces[key, place]:
            if main:
                whole[region] = piece[: len(whole[region])]
        # Each byte is set on one rank only, so summing bytes changes no bit.
        dist.reduce(whole.view(torch.int8), 0)
        return whole.cpu() if dist.get_rank() == 0 else whole
