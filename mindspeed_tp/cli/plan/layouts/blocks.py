"""What each kind of block costs the busiest rank of a tensor-parallel group, for one microbatch."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

from mindspeed_tp.cli.plan.layouts.job import Training
from mindspeed_tp.hf.sizes import ModelSizes
from mindspeed_tp.layout import cost, traffic, work
from mindspeed_tp.layout.cost import WeightCounts
from mindspeed_tp.layout.decision import Stock, Unaligned
from mindspeed_tp.layout.mixers import MixerLayout
from mindspeed_tp.layout.patterns import ATTENTION, EXPERTS, MLP, OF_MIXERS
from mindspeed_tp.layout.step import BF16_BYTES, Step


class Block(NamedTuple):
    """One block, without the routed experts' own weights, activations and exchange."""

    #: The parameters that it holds, and those that LoRA adds for each of its rank.
    parameters: int
    adapters: int
    #: The bytes that it saves for the backward pass, and those that only that pass needs.
    saved: float
    scratch: float
    #: Its multiply-adds in the forward pass, and the bytes that it sends in both passes.
    work: float = 0
    sent: float = 0


class Blocks:
    """The blocks of a model at one TP, expert TP and CP size. Sizes are the busiest rank's."""

    def __init__(
        self, model: ModelSizes, decision: Stock | Unaligned, tp: int, cp: int, training: Training
    ) -> None:
        self.model, self.training, self.tp, self.cp = model, training, tp, cp
        self.shape, self.element = decision.shape, training.element
        self.layout = decision.layout if isinstance(decision, Unaligned) else None
        self.weights = (
            WeightCounts.of_layout(self.layout)
            if self.layout
            else WeightCounts.of_stock(self.shape, tp)
        )
        self.tokens = training.micro_batch * training.length // cp
        # Beside TE the tokens ignore the ranks' speeds.
        speeds = self.shape.speeds_on(tp) * (training.device != "cuda") or (1,) * tp
        self._share = max(speeds) / sum(speeds)
        #: The tokens that a rank has between the blocks, and the bytes of their hidden states.
        self.own_tokens = self.tokens * (self._share if training.sequence_parallel else 1)
        self.stream = self.own_tokens * self.shape.hidden * self.element
        self.heads, self.groups = self._heads_and_groups()
        self.together, self.routed_experts = cache(self._together), cache(self._routed_experts)
        self.output = self._output()
        self.by_symbol = {symbol: self._block(symbol) for symbol in set(model.blocks)}

    def _together(self, counts: tuple[tuple[str, int], ...]) -> Block:
        """Sums so many blocks of each symbol. They use their scratch space one at a time."""
        parts = [(self.by_symbol[symbol], count) for symbol, count in counts]
        sums = map(sum, zip(*([count * n for n in block] for block, count in parts), strict=True))
        return Block(*sums)._replace(scratch=max(block.scratch for block, _ in parts))

    def _block(self, symbol: str) -> Block:
        if symbol == ATTENTION:
            block = self._attention()
        elif symbol == MLP:
            block = self._mlp(self.weights.mlp.largest)
        elif symbol == EXPERTS:
            block = self._router_and_shared_experts()
        else:
            block = self._mixer(next(axis for axis in OF_MIXERS if OF_MIXERS[axis] == symbol))
        done, sent = self._rates(symbol)
        # A dropout's mask has one byte for each value, but on the CPU it has the values' type.
        mask = self.stream / (1 if self.training.device == "cpu" else self.element)
        return block._replace(
            saved=block.saved + self._norm() + mask * self.training.has_dropout,
            work=done - self.output.work,
            sent=sent - self.output.sent,
        )

    def _rates(self, pattern: str) -> tuple[float, float]:
        """Returns the work and the bytes sent by `pattern` with the embedding and output layer."""
        training = self.training
        step = Step(pattern, training.length, training.micro_batch, self.model.top_k)
        own = step._replace(length=training.length // self.cp)
        if self.layout:
            done = work.of_layout(self.layout, step, None)
            sent = traffic.of_layout(self.layout, own, None)
        else:
            done = work.of_stock(self.shape, self.tp, step)
            sent = traffic.of_stock(self.shape, self.tp, own)
        return done.critical_path * self.tokens, sum(map(max, sent.values())) * (
            self.element / BF16_BYTES
        )

    def _norm(self) -> float:
        """A kernel saves its input, and the next linear its output. The CPU has none for RMS."""
        if self.training.device == "cpu" and self.training.has_rms_norm:
            return self.stream + 2 * 4 * self.stream / self.element
        return 2 * self.stream

    def _heads_and_groups(self) -> tuple[int, int]:
        """Returns the query heads that the busiest rank attends with, and their KV groups."""
        if self.layout is None:
            return self.shape.heads // self.tp, -(-self.shape.groups // self.tp)
        heads = self.layout.attention
        return max((len(each), len(heads.groups_of(each))) for each in heads.heads_by_rank)

    def _attention(self) -> Block:
        training, shape, heads, groups = self.training, self.shape, self.heads, self.groups
        key, value = shape.key_and_value_size
        # The queries, keys and values, the output twice over, any gate, and RoPE's four tables.
        features = heads * (key + value * (2 + 2 * shape.output_gate)) + groups * (key + value)
        features += 4 * (shape.latent.rotary_key if shape.latent else key)
        features += heads * shape.latent.key_value_per_head if shape.latent else 0
        saved: float = self.tokens * features * self.element
        down = cost.down_projections(shape)
        saved += 3 * self.own_tokens * down / shape.hidden * self.element
        scratch = saved
        if self.layout is None and training.has_plain_attention:
            scores = self.tokens * heads * training.length * self.element
            scratch += 4 * scores
            saved += (scores + training.length**2) * (training.recompute != "selective")
        held = self.weights.attention.largest
        return Block(held + down, self._adapters(held), saved, scratch)

    def _mlp(self, parameters: int) -> Block:
        """It saves the outputs of `linear_fc1` and the activation: a value for each weight row."""
        saved = self.tokens * parameters / self.shape.hidden * self.element
        return Block(parameters, self._adapters(parameters), saved, saved)

    def _router_and_shared_experts(self) -> Block:
        assert self.shape.experts is not None
        shared = self._mlp(self.weights.shared_experts.largest)
        scores = 3 * 4 * self.own_tokens * self.shape.experts.number
        parameters = shared.parameters + cost.router(self.shape)
        return shared._replace(parameters=parameters, saved=shared.saved + scores)

    def _mixer(self, axis: str) -> Block:
        """It saves its input projection's output before and after the convolution and the gate."""
        mixer = next(each for each in self.shape.mixers if each.axis == axis)
        split = self.layout.mixers[axis] if self.layout else MixerLayout.equal(mixer, self.tp)
        saved = self.tokens * (3 * split.in_proj.largest + 2 * split.inner.largest) * self.element
        held = self.weights.mixers[axis].largest
        return Block(held, self._adapters(held), saved, saved)

    def _adapters(self, parameters: int) -> int:
        """A pair of linears gets factors for its split features, and two for the hidden size."""
        return parameters and parameters // self.shape.hidden + 2 * self.shape.hidden

    def _output(self) -> Block:
        """Returns the final norm, the output layer and the loss."""
        held = self.weights.vocabulary.largest
        logits = self.tokens * held / self.shape.hidden
        if self.layout:  # Our loss turns the logits into their gradient in place.
            saved, scratch = logits * self.element, 0.0
        else:  # Stock's loss saves the probabilities in float32.
            saved, scratch = logits * 4, logits * self.element * (self.element < 4)
        return Block(held, 0, saved + self._norm(), scratch, *self._rates(""))

    def _routed_experts(self, ep: int) -> tuple[Block, float]:
        """Returns a layer's routed experts, and how many times the mean load their rank has."""
        experts = self.shape.experts
        assert experts is not None
        own = -(-experts.number // ep)
        excess = own * ep / experts.number
        copies = self.tokens * self._share * self.model.top_k
        width, one = self.shape.expert_input, self.weights.expert.largest
        # Each copy of a token that arrives is saved as the input, and once for each weight row.
        arrived = copies * experts.ranks * excess
        saved = arrived * (width + one / width) * self.element
        # Experts that are split gather their tokens into buffers of their own.
        copied = 3 + 2 * (experts.ranks > 1)
        scratch = arrived * (copied * width + one / width / own) * self.element
        sent = 4 * copies * excess * (1 - 1 / ep) * width * self.element
        return Block(own * one, own * self._adapters(one), saved, scratch, 0, sent), excess
