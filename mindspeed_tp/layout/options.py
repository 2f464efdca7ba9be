"""Everything besides a model's sizes that decides which layers it gets."""

from __future__ import annotations

from argparse import Namespace
from dataclasses import dataclass, replace

from mindspeed_tp import environment
from mindspeed_tp.layout.axes import HEADS, TOKENS
from mindspeed_tp.layout.reasons import Reason
from mindspeed_tp.layout.refusals import Setting

_USE_TE = "use Transformer Engine's attention"
FORCED = Reason(f"{environment.FORCE}=1", hint=f"unset {environment.FORCE}")
WEIGHTED = Reason("shards by speed", hint=f"unset {environment.WEIGHTS}")
WEIGHTED_TOKENS = WEIGHTED._replace(text="tokens by speed", axis=TOKENS)
UNALIGNED_FLAG = Reason("--unaligned-linear", hint="leave out --unaligned-linear")
TE_SPEC = Reason("TE's spec without TE", hint="use the local spec (`--transformer-impl local`)")
ALIBI = Reason("ALiBi", HEADS, hint="")
SOFT_CAP = Reason("capped attention logits", HEADS, hint="")
LATENT_ATTENTION = Reason("latent attention without TE", HEADS, _USE_TE)
CONTEXT_PARALLELISM = Reason("context parallelism without TE", HEADS, _USE_TE)
QK_CLIP = Reason("qk_clip without TE", HEADS, _USE_TE)

#: The flags that are no fields of the config, each with its key in `refusals.REFUSED`.
_REFUSED_FLAGS = {
    "use_torch_fsdp2": "fsdp",
    "use_megatron_fsdp": "fsdp",
    "use_legacy_models": "other_models",
}

#: In `Options.unused`, this says that no layer runs stock's own code for the output gate.
GATE = "gate"


@dataclass(frozen=True)
class Options:
    #: Why the model needs the unaligned layers even if its sizes divide.
    required: tuple[Reason, ...] = ()
    #: Why it should get them, unless a setting in `refused` needs stock's layers.
    preferred: tuple[Reason, ...] = ()
    #: The settings that are on, and that only stock's layers implement.
    refused: tuple[Setting, ...] = ()
    #: The axes that the config has sizes for, but that no layer uses. They need not divide.
    unused: frozenset[str] = frozenset()
    #: The tokens that sequence parallelism splits, where that is known beforehand.
    sequence: int | None = None
    #: Whether the ranks' speeds, if they differ, also decide the split of those tokens.
    weighs_tokens: bool = False
    #: Stock's layers pad the vocabulary to this times the TP size. None if its size is fixed.
    vocabulary_multiple: int | None = None
    #: What FP8 needs each width to be a multiple of.
    unit: int = 1
    #: What it prefers: the side of a block that has one scale.
    block: int = 1
    #: Whether stock lets ranks share a KV group, and whether it then splits the output gate.
    stock_shares_groups: bool = True
    stock_splits_gates: bool = True

    @classmethod
    def of_flags(cls, flags: Namespace, has_te: bool) -> Options:
        """Reads the options from `megatron.training`'s flags, or from those that `plan` takes."""
        given = {name: value for name, value in vars(flags).items() if value}
        cp_size = given.get("context_parallel_size", 1)
        asks_for_te = given.get("transformer_impl", "transformer_engine") == "transformer_engine"
        required = {UNALIGNED_FLAG: "unaligned_linear" in given, ALIBI: "alibi" in given}
        preferred = {
            TE_SPEC: asks_for_te,
            LATENT_ATTENTION: "multi_latent_attention" in given,
            CONTEXT_PARALLELISM: cp_size > 1,
            QK_CLIP: "qk_clip" in given,
        }
        refused = [
            Setting(key, f"--{name.replace('_', '-')}")
            for name, key in _REFUSED_FLAGS.items()
            if name in given
        ]
        if setting := refused_optimizer(given.get("optimizer", "adam"), given.get("muon_tp_mode")):
            refused.append(setting)
        return cls(
            required=those_that_hold(required),
            preferred=() if asks_for_te and has_te else those_that_hold(preferred),
            refused=tuple(refused),
            sequence=sequence_of(flags),
        )

    def with_environment(self) -> Options:
        forced = (FORCED,) if environment.forced() else ()
        return replace(self, required=(*self.required, *forced))


def refused_optimizer(name: str, muon_tp_mode: str | None) -> Setting | None:
    if name not in ("adam", "sgd", "muon", "dist_muon"):
        return Setting("other_optimizers", f"optimizer={name!r}")
    if "muon" in name and muon_tp_mode == "layer_sharded":
        return Setting("other_optimizers", f"muon_tp_mode={muon_tp_mode!r}")
    return None


def sequence_of(flags: Namespace) -> int | None:
    """Returns the length of the decoder's sequence, if sequence parallelism splits it."""
    if not getattr(flags, "sequence_parallel", False):
        return None
    length = getattr(flags, "decoder_seq_length", None) or flags.seq_length
    return length // (getattr(flags, "context_parallel_size", None) or 1)


def those_that_hold(reasons: dict[Reason, bool]) -> tuple[Reason, ...]:
    return tuple(reason for reason, holds in reasons.items() if holds)
