"""Measures what attention load balancing costs here, on the layers that a job would get.

Each figure comes from timing core attention, forward and backward, with and without balancing.
Times become multiply-adds of the forward pass, at the speed of the unbalanced call.
"""

from __future__ import annotations

import statistics
from collections.abc import Callable
from functools import partial
from itertools import count

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer import TransformerConfig, build_module
from megatron.core.transformer.enums import AttnMaskType

from mindspeed_tp.backends import current_backend
from mindspeed_tp.backends.libraries import has_te
from mindspeed_tp.cli.doctor.ranks import median_seconds, seconds, seconds_in_turns, world
from mindspeed_tp.collectives import forward_context
from mindspeed_tp.collectives.transfers import all_to_all
from mindspeed_tp.layers.attention import UnalignedDotProductAttention
from mindspeed_tp.layers.state import decision_of
from mindspeed_tp.layout import load_balancing
from mindspeed_tp.layout.load_balancing import FREE, Cost
from mindspeed_tp.layout.step import Step

#: At this length the kernels take next to no time, so what remains is latency and the host's work.
_SHORT = 64
_LENGTHS, _LENGTHS_ON_HOST = (16384, 32768, 65536, 131072), (1024, 2048, 4096)
_DOCUMENTS = 16


class _Attention:
    """One layer's core attention, with 2 heads on half of the ranks and 1 on the others."""

    def __init__(self) -> None:
        ranks, on_host = dist.get_world_size(), current_backend().is_host
        self.dtype = torch.float32 if on_host else torch.bfloat16
        config = TransformerConfig(
            tensor_model_parallel_size=ranks,
            num_layers=1,
            hidden_size=16,
            num_attention_heads=ranks + ranks // 2,
            kv_channels=64 if on_host else 128,
            attention_dropout=0.0,
            params_dtype=self.dtype,
            bf16=not on_host,
            transformer_impl="transformer_engine" if has_te() else "local",
        )
        spec = gpt_layer_specs.get_gpt_layer_local_spec()
        if has_te():
            spec = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec()
        attention = build_module(spec.submodules.self_attention, config=config, layer_number=1)
        decision = decision_of(attention)
        assert decision is not None
        self.core, self.layout = attention.core_attention, decision.layout

    def step(self, length: int, is_balanced: bool, packed: bool = False) -> Callable[[], object]:
        """Returns a function that runs the layer as all layers of one forward pass would."""
        for part in self.core.modules():
            if isinstance(part, UnalignedDotProductAttention):
                ours = part
        heads, packing, cache = len(ours.heads), None, dict[tuple, object]()
        shape = (length, *[1] * (not packed), heads, self.layout.attention.head_size)
        inputs = [torch.randn(shape, dtype=self.dtype).cuda().requires_grad_() for _ in "qkv"]
        if packed:
            ends = torch.linspace(0, length, _DOCUMENTS + 1).int().cuda()
            longest = -(-length // _DOCUMENTS) + 1
            packing = PackedSeqParams("thd", ends, ends, None, None, longest, longest)

        def run() -> None:
            ours.load_balancing = is_balanced
            with forward_context.changed(cache=cache):
                output = self.core(*inputs, None, AttnMaskType.causal, packed_seq_params=packing)
            torch.autograd.grad(output, inputs, output.detach())

        return run


def measure(is_crowded: bool) -> tuple[Cost, float]:
    """Returns the cost, and the multiply-adds in a second. All ranks get the same.

    Ranks that share devices cannot gain from balancing, so they try only one length.
    """
    lengths = _LENGTHS_ON_HOST if current_backend().is_host else _LENGTHS
    parallel_state.initialize_model_parallel(dist.get_world_size())
    try:
        tensor_parallel.model_parallel_cuda_manual_seed(0)
        return _measure(_Attention(), lengths[:1] if is_crowded else lengths)
    finally:
        parallel_state.destroy_model_parallel()


def _measure(attention: _Attention, lengths: tuple[int, ...]) -> tuple[Cost, float]:
    def times(length: int) -> list[float]:
        return seconds_in_turns(attention.step(length, False), attention.step(length, True))

    plain, balanced = times(_SHORT)
    per_call = max(balanced - plain, 0)

    # The cost must be right where it decides, which is at the first length that clearly gains.
    for length in lengths:
        plain, balanced = times(length)
        if balanced < 0.95 * plain:
            break
    call = Step(length=length).attention(attention.layout)
    call = call._replace(element_size=attention.dtype.itemsize)
    tasks = load_balancing.tasks_for(call, FREE)
    moved = max(load_balancing.bytes_moved(call, tasks))
    speed = max(load_balancing.loads(call, None)) / plain
    # The kernels may be slower on parts of heads. That loss counts with the transfers.
    loss = balanced - max(load_balancing.loads(call, tasks)) / speed - per_call
    per_byte = max(loss, 2 * _transfer_seconds(moved)) / moved  # Backward moves as many.

    new_lengths = count(_SHORT + 7, 7)

    def on_new_lengths(packed: bool) -> float:
        attention.step(next(new_lengths), True, packed)()  # Kernels load at their first use.
        attention.step(next(new_lengths), False, packed)()
        plain, balanced = (
            statistics.mean(
                seconds(attention.step(next(new_lengths), is_on, packed)) for _ in range(5)
            )
            for is_on in (False, True)
        )
        return max(balanced - plain - per_call, 0)

    in_seconds = per_byte, per_call, on_new_lengths(packed=True), on_new_lengths(packed=False)
    return Cost(*(round(each * speed) for each in in_seconds)), speed


def _transfer_seconds(size: int) -> float:
    """Times an all-to-all in which each rank sends and receives `size` bytes in all."""
    group = world()
    to, source = ([0] * group.size() for _ in range(2))
    to[group.rank() - 1] = source[(group.rank() + 1) % group.size()] = size // 8
    start = partial(all_to_all, torch.zeros(size // 8).cuda(), to, source, group)
    return median_seconds(lambda: start().wait())
