"""Estimates a layout's peak memory and its time for a step, one pipeline stage at a time."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import NamedTuple

from mindspeed_tp.cli.plan.layouts.blocks import Block, Blocks
from mindspeed_tp.cli.plan.layouts.job import Hardware, Parallel
from mindspeed_tp.hf.sizes import ModelSizes
from mindspeed_tp.layout.patterns import ATTENTION, EXPERTS


class Stage(NamedTuple):
    #: The number of each kind of block, by its symbol.
    blocks: tuple[tuple[str, int], ...]
    layers: int
    is_first: bool
    is_last: bool


class Memory(NamedTuple):
    """The bytes on the fullest rank, at its peak."""

    weights: float
    gradients: float
    optimizer: float
    activations: float
    logits: float


class Seconds(NamedTuple):
    """The parts of a step on the slowest stage."""

    compute: float
    communication: float
    bubble: float


def stages_of(model: ModelSizes, counts: list[int]) -> dict[Stage, list[int]]:
    """Returns the pipeline's different stages, each with the pipeline ranks that have it."""
    stages: dict[Stage, list[int]] = {}
    bounds, pp = pairwise(accumulate(counts, initial=0)), len(counts)
    for rank, (start, stop) in enumerate(bounds):
        kinds = model.kinds[start:stop] + model.mtp_kinds * model.mtp_layers * (rank == pp - 1)
        blocks = tuple(sorted(Counter("".join(kinds)).items()))
        stages.setdefault(Stage(blocks, len(kinds), rank == 0, rank == pp - 1), []).append(rank)
    return stages


class Load(NamedTuple):
    """What a stage holds and does for one microbatch. It does not depend on the DP size."""

    parameters: float
    #: The trained parameters outside the routed experts, and inside them.
    trained: float
    trained_in_experts: float
    #: The bytes that are saved for each microbatch in flight, in the layers and for the loss.
    saved: float
    logits: float
    #: What the backward pass adds for a moment: in the loss, in a layer, and in the embedding.
    scratch: tuple[float, float, float]
    flops: float
    #: The bytes that are sent in the TP, EP, CP and PP groups.
    sent: tuple[float, float, float, float]


def load_of(stage: Stage, blocks: Blocks, ep: int) -> Load:
    model, training, counts = blocks.model, blocks.training, dict(stage.blocks)
    total = blocks.together(stage.blocks)
    routed, excess, expert_layers = Block(0, 0, 0, 0), 1.0, counts.get(EXPERTS, 0)
    if expert_layers:
        routed, excess = blocks.routed_experts(ep)

    predictions = (1 + model.mtp_layers) * stage.is_last
    is_alone = stage.is_first and stage.is_last
    # A last stage has a copy of the embedding for a tied output layer, or for MTP.
    has_embedding = stage.is_first or (stage.is_last and (model.tied or model.mtp_layers > 0))
    tables = has_embedding + (stage.is_last and not model.tied)
    dense = total.parameters + tables * blocks.output.parameters
    dense += model.other_parameters * stage.is_first
    dense += model.mtp_layers * blocks.weights.mtp_projection.largest * stage.is_last
    trained = dense, expert_layers * routed.parameters
    parameters = sum(trained)
    if rank := training.lora_rank:
        trained = rank * total.adapters, rank * expert_layers * routed.adapters
        parameters += sum(trained)

    per_layer = (total.saved + expert_layers * routed.saved) / max(stage.layers, 1)
    recomputed = training.recomputed(stage.layers)
    together = min(training.recompute_layers, recomputed)
    if training.recompute_method == "block":
        together = min(together, 1)
    # The layers that keep their activations come last, and are freed before any is recomputed.
    kept = stage.layers - recomputed
    saved = kept * per_layer
    saved += blocks.stream * (recomputed / max(together, 1) + (not is_alone))
    # The weight's gradient is formed in its own type, before it is added to the buffer.
    of_table = blocks.output.parameters * training.element * (not training.lora_rank)
    scratch = (
        (blocks.output.scratch + of_table) * stage.is_last,
        max(total.scratch, routed.scratch) + max(together - kept, 0) * per_layer,
        of_table * stage.is_first * (1 + (model.tied and is_alone)),
    )

    # The backward pass takes two products for each of the forward pass, or one for frozen weights.
    passes, again = 2 if training.lora_rank else 3, recomputed / max(stage.layers, 1)
    work = total.work + expert_layers * (excess - 1) * blocks.by_symbol.get(EXPERTS, routed).work
    flops = 2 * ((passes + again) * work + passes * predictions * blocks.output.work)
    ends = blocks.output.sent * (stage.is_first + predictions) / 2
    keys = blocks.groups * sum(blocks.shape.key_and_value_size) * blocks.tokens
    sent = (
        total.sent * (1 + 2 * again / 5) + ends,
        expert_layers * routed.sent * (1 + again / 2),
        counts.get(ATTENTION, 0) * (3 + again) * (blocks.cp - 1) * keys * training.element,
        blocks.stream * (2 - stage.is_first - stage.is_last),
    )
    return Load(
        parameters, *trained, saved, predictions * blocks.output.saved, scratch, flops, sent
    )


def peak_memory(
    loads: list[tuple[Load, list[int]]], blocks: Blocks, parallel: Parallel, microbatches: float
) -> Memory:
    return max(_memory_by_stage(loads, blocks, parallel, microbatches), key=sum)


def _memory_by_stage(
    loads: list[tuple[Load, list[int]]], blocks: Blocks, parallel: Parallel, microbatches: float
) -> Iterator[Memory]:
    training, dense_ranks, expert_ranks = blocks.training, 1, 1
    if training.distributed_optimizer:
        dense_ranks, expert_ranks = parallel.dp * parallel.cp, parallel.expert_dp
    # The buffers into which the TP ranks gather a block's input, and its output's gradient.
    buffers = 3 * blocks.tokens * blocks.shape.hidden * training.element * (parallel.tp > 1)
    for load, ranks in loads:
        # Under 1F1B a stage starts one microbatch for itself and for each stage after it.
        in_flight = min(parallel.pp - ranks[0], max(microbatches, 1))
        in_loss, in_layer, in_embedding = load.scratch
        activations, logits = max(
            (in_flight * load.saved, load.logits + in_loss),
            (in_flight * load.saved + in_layer, 0),
            ((in_flight - 1) * load.saved + in_embedding, 0),
            key=sum,
        )
        sharded = load.trained / dense_ranks + load.trained_in_experts / expert_ranks
        yield Memory(
            load.parameters * training.element,
            (load.trained + load.trained_in_experts) * training.gradient,
            sharded * training.optimizer_state,
            activations + buffers,
            logits,
        )


def step_time(
    loads: list[tuple[Load, list[int]]],
    blocks: Blocks,
    parallel: Parallel,
    microbatches: float,
    hardware: Hardware,
    node: int,
) -> Seconds:
    """`node` is how many consecutive ranks share a node, or 0 if TP groups span nodes."""
    tp, pp, dp, cp, ep, etp = parallel
    spans = tp, etp * ep, tp * cp, parallel.devices, tp * cp * dp
    *rates, of_dp = (hardware.in_node if each <= node else hardware.network for each in spans)
    slowest, one_through_all, reduction = (0.0, 0.0), 0.0, 0.0
    for load, ranks in loads:
        in_tp, in_ep, in_cp, in_pp = load.sent
        sending = in_tp / rates[0] + in_ep / rates[1] + in_cp / rates[2] + in_pp / rates[3]
        parts = load.flops / hardware.flops, sending
        slowest = max(slowest, parts, key=sum)
        one_through_all += sum(parts) * len(ranks)
        reduced = load.trained * (1 - 1 / (dp * cp))
        reduced += load.trained_in_experts * (1 - 1 / parallel.expert_dp)
        reduction = max(reduction, 2 * reduced * blocks.training.gradient / of_dp)
    compute, communication = slowest
    if blocks.training.overlaps_gradients:  # It hides behind the last backward pass.
        reduction = max(reduction - 2 / 3 * compute, 0)
    bubble = one_through_all - sum(slowest) if pp > 1 else 0
    return Seconds(microbatches * compute, microbatches * communication + reduction, bubble)
