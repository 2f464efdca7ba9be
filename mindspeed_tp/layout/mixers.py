"""A recurrent layer ("mixer"), Gated DeltaNet or Mamba, split by head.

The heads of one group share two vectors for each token: Gated DeltaNet's query and key, or Mamba's
B and C. As with attention's K and V, their weights lie with the group's last head, and other ranks
are sent them.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from math import gcd
from typing import Any, NamedTuple

from mindspeed_tp.errors import UnsupportedError
from mindspeed_tp.layout import axes, limits, patterns
from mindspeed_tp.layout.heads import HeadLayout
from mindspeed_tp.layout.split import Split

#: The values of `experimental_attention_variant` for Gated DeltaNet. The first is from 0.20.
GATED_DELTA_NET = ("gdn", "gated_delta_net")
#: The width of Mamba's convolution, for which Megatron has no option.
MAMBA_CONVOLUTION = 4


class Mixer(NamedTuple):
    axis: str
    #: What Megatron calls the heads and the groups, for messages.
    names: tuple[str, str]
    heads: int
    groups: int
    head_size: int
    #: The size of each shared vector.
    state_size: int
    #: How many single numbers, such as a gate, the input projection gives each head.
    scalars: int
    #: Stock splits a rank's groups again, over this many context-parallel ranks.
    context_ranks: int
    #: The width of the convolution over the heads' features and the shared vectors.
    convolution: int = MAMBA_CONVOLUTION

    @classmethod
    def all_of(cls, config: Any, pattern: str = "") -> tuple[Mixer, ...]:
        variant = getattr(config, "experimental_attention_variant", None)
        has_delta_net = variant in GATED_DELTA_NET or patterns.GATED_DELTA_NET in pattern
        mixers = [cls.of_gated_delta_net(config)] if has_delta_net else []
        if patterns.MAMBA in pattern:
            mixers.append(cls.of_mamba(config, 2 * config.hidden_size))
        return tuple(mixers)

    @classmethod
    def of_mamba(cls, config: Any, usual_width: int) -> Mixer:
        """`usual_width` is that of all heads together, if the config does not give their number."""
        return cls(
            axes.MAMBA_HEADS,
            ("heads of Mamba", "groups of Mamba"),
            heads=config.mamba_num_heads or usual_width // config.mamba_head_dim,
            groups=config.mamba_num_groups,
            head_size=config.mamba_head_dim,
            state_size=config.mamba_state_dim,
            scalars=1,
            context_ranks=getattr(config, "context_parallel_size", 1),
        )

    @property
    def name(self) -> str:
        return self.axis.removesuffix("_heads")

    @property
    def inner(self) -> int:
        """The features of all heads, which are the output projection's input."""
        return self.heads * self.head_size

    @property
    def sections(self) -> dict[str, int]:
        """The rows of the input projection, by the names under which stock stores them."""
        inner, shared, heads = self.inner, self.groups * self.state_size, self.heads
        if self.axis == axes.MAMBA_HEADS:
            return {"z": inner, "x": inner, "B": shared, "C": shared, "dt": heads}
        convolved = {"query": shared, "key": shared, "value": inner}
        return convolved | {"z": inner, "beta": heads, "alpha": heads}

    def check(self) -> None:
        limits.require_at_most(limits.MAX_HEADS, self.heads, f"The number of {self.names[0]}")
        if not self.heads:
            raise UnsupportedError(
                f"No head of {self.head_size} fits. Give the number of {self.names[0]}."
            )
        if self.heads % self.groups:
            raise UnsupportedError(
                f"{self.heads} {self.names[0]} do not form {self.groups} equal groups. "
                f"Make the number of {self.names[1]} a divisor of {self.heads}."
            )

    def divides(self, ranks: int) -> bool:
        """Whether stock can split it."""
        if self.groups % ranks:
            return False
        own, peers = self.groups // ranks, self.context_ranks
        # Only for Mamba does stock repeat a group on several context-parallel ranks.
        can_repeat = self.axis == axes.MAMBA_HEADS and peers % own == 0
        return self.heads // ranks % peers == 0 and (own % peers == 0 or can_repeat)

    @classmethod
    def of_gated_delta_net(cls, config: Any) -> Mixer:
        return cls(
            axes.GDN_HEADS,
            ("value heads of Gated DeltaNet", "key heads of Gated DeltaNet"),
            heads=config.linear_num_value_heads,
            groups=config.linear_num_key_heads,
            head_size=config.linear_value_head_dim,
            state_size=config.linear_key_head_dim,
            scalars=2,
            convolution=config.linear_conv_kernel_dim,
            context_ranks=getattr(config, "context_parallel_size", 1),
        )


@dataclass(frozen=True)
class MixerLayout:
    mixer: Mixer
    heads: Split
    #: What FP8 needs each width to be a multiple of.
    unit: int = 1

    @classmethod
    def equal(cls, mixer: Mixer, ranks: int) -> MixerLayout:
        return cls(mixer, Split.balanced(mixer.heads, ranks))

    @cached_property
    def _by_head(self) -> HeadLayout:
        return HeadLayout(self.heads, self.mixer.groups, self.mixer.state_size)

    @cached_property
    def groups(self) -> Split:
        """How many groups' weights each rank holds. It may be none."""
        return Split(tuple(len(self._by_head.owned_groups(r)) for r in range(self.heads.ranks)))

    @property
    def groups_span_ranks(self) -> bool:
        return self._by_head.groups_span_ranks

    @property
    def sends_features(self) -> bool:
        return self.groups_span_ranks or self.scalars != self.heads

    def groups_of(self, heads: range) -> range:
        return self._by_head.groups_of(heads)

    def group_sizes(self, heads: range) -> list[int]:
        return self._by_head.group_sizes(heads)

    @cached_property
    def scalars(self) -> Split:
        """For how many heads each rank holds the scalars' rows: its own, unless FP8 forbids it."""
        step = self.unit // gcd(self.unit, self.mixer.scalars)
        if self.mixer.heads % step or not any(size % step for size in self.heads.sizes):
            return self.heads
        return Split.balanced(self.mixer.heads // step, self.heads.ranks).scaled(step)

    @cached_property
    def inner(self) -> Split:
        """The split of the heads' features, and so of the output projection's input."""
        return self.heads.scaled(self.mixer.head_size)

    @cached_property
    def shared(self) -> Split:
        """The split of the features of one shared vector."""
        return self.groups.scaled(self.mixer.state_size)

    @cached_property
    def in_proj(self) -> Split:
        """The split of the input projection's rows: values, gates, shared vectors and scalars."""
        sizes = zip(self.inner.sizes, self.shared.sizes, self.scalars.sizes, strict=True)
        return Split(tuple(2 * a + 2 * b + self.mixer.scalars * c for a, b, c in sizes))
