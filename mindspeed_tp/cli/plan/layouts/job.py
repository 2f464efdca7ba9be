"""What the ranking of layouts needs to know: how a model is trained, and on which machines."""

from __future__ import annotations

import argparse
import re
from dataclasses import dataclass
from typing import NamedTuple

from mindspeed_tp.cli.text import positive
from mindspeed_tp.layout.limits import MAX_WIDTH, require_at_most

_UNITS = {"K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


class Parallel(NamedTuple):
    """A layout's parallel sizes. `etp` is the experts' own TP size."""

    tp: int = 1
    pp: int = 1
    dp: int = 1
    cp: int = 1
    ep: int = 1
    etp: int = 1

    @property
    def devices(self) -> int:
        return self.tp * self.pp * self.dp * self.cp

    @property
    def expert_dp(self) -> int:
        return self.tp * self.dp * self.cp // (self.etp * self.ep)

    def flags(self, has_experts: bool) -> dict[str, int]:
        """Returns Megatron's flags. The DP size follows from them and the number of ranks."""
        sizes = {"tensor-model": self.tp, "pipeline-model": self.pp, "context": self.cp}
        if has_experts:
            sizes |= {"expert-model": self.ep, "expert-tensor": self.etp}
        return {f"--{name}-parallel-size": size for name, size in sizes.items()}

    def __str__(self) -> str:
        shown = [(name, size) for name, size in self._asdict().items() if size > 1]
        if self.ep == 1 and self.etp == self.tp:  # Megatron's default
            shown = [each for each in shown if each[0] != "etp"]
        return ", ".join(f"{name.upper()} {size}" for name, size in shown) or "TP 1"


class Hardware(NamedTuple):
    """Sustained rates of one device: FLOP/s, and bytes per second inside a node and out of it."""

    flops: float
    in_node: float
    network: float


#: Round figures for an H100 with NVLink, an Ascend 910B, and a CPU core. None is measured.
HARDWARE = {
    "cuda": Hardware(500e12, 300e9, 40e9),
    "npu": Hardware(200e12, 150e9, 20e9),
    "cpu": Hardware(20e9, 10e9, 10e9),
}


@dataclass(frozen=True)
class Training:
    """The settings that decide a step's memory and time, beside the model and the layout."""

    device: str
    length: int
    micro_batch: int
    #: None if any will do.
    global_batch: int | None
    #: The bytes of a weight and of an activation, and those of a gradient.
    element: int
    gradient: int
    #: The bytes of a trained parameter's float32 state: the master weight and the moments.
    optimizer_state: int
    distributed_optimizer: bool
    overlaps_gradients: bool
    sequence_parallel: bool
    #: Whether stock's layers would form the matrix of attention scores.
    has_plain_attention: bool
    has_rms_norm: bool
    has_dropout: bool
    #: "full", "selective" or None. A full one is "uniform" or by "block", with a number of layers.
    recompute: str | None
    recompute_method: str
    recompute_layers: int
    lora_rank: int

    @classmethod
    def of_flags(cls, flags: argparse.Namespace, device: str, is_from_config: bool) -> Training:
        """A config stands for bf16 without dropout. Megatron's flags have Megatron's defaults."""
        for flag in ("global_batch_size", "recompute_num_layers", "lora_rank"):
            require_at_most(MAX_WIDTH, getattr(flags, flag) or 0, f"--{flag.replace('_', '-')}")
        if (flags.global_batch_size or 0) % flags.micro_batch_size:
            raise ValueError(
                f"--global-batch-size {flags.global_batch_size} is no multiple of "
                f"--micro-batch-size {flags.micro_batch_size}."
            )
        if flags.bf16 + flags.fp16 + flags.fp32 > 1:
            raise ValueError("Give only one of --bf16, --fp16 and --fp32.")
        is_half = flags.bf16 or flags.fp16 or (is_from_config and not flags.fp32)
        has_half_gradients = flags.fp16 or (is_half and flags.grad_reduce_in_bf16)
        moments = 4 if flags.optimizer in ("sgd", "muon", "dist_muon") else 8
        # The optimizer steps on float32 copies of half-precision weights and gradients.
        copies = 4 * is_half + 4 * has_half_gradients
        dropout = not is_from_config if flags.hidden_dropout is None else flags.hidden_dropout
        return cls(
            device=device,
            length=flags.decoder_seq_length or flags.seq_length,
            micro_batch=flags.micro_batch_size,
            global_batch=flags.global_batch_size,
            element=2 if is_half else 4,
            gradient=2 if has_half_gradients else 4,
            optimizer_state=moments + copies,
            distributed_optimizer=flags.use_distributed_optimizer or flags.optimizer == "dist_muon",
            overlaps_gradients=flags.overlap_grad_reduce,
            sequence_parallel=True,
            has_plain_attention=flags.transformer_impl == "local" and not flags.use_flash_attn,
            has_rms_norm=flags.normalization == "RMSNorm"
            if flags.normalization
            else is_from_config,
            has_dropout=bool(dropout),
            recompute="selective" if flags.recompute_activations else flags.recompute_granularity,
            recompute_method=flags.recompute_method,
            recompute_layers=flags.recompute_num_layers,
            lora_rank=flags.lora_rank or 0,
        )

    def recomputed(self, layers: int) -> int:
        """Returns how many of a stage's layers keep only their input."""
        if self.recompute != "full":
            return 0
        return layers if self.recompute_method == "uniform" else min(self.recompute_layers, layers)


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("How the model is trained, for --devices")
    group.add_argument("--global-batch-size", type=positive, metavar="N")
    for flag in (
        "--bf16",
        "--fp16",
        "--grad-reduce-in-bf16",
        "--use-distributed-optimizer",
        "--overlap-grad-reduce",
        "--recompute-activations",
        "--disable-bias-linear",
    ):
        group.add_argument(flag, action="store_true")
    group.add_argument("--fp32", action="store_true", help="train a MODEL in float32, not in bf16")
    group.add_argument("--recompute-granularity", choices=["full", "selective"])
    group.add_argument("--recompute-method", choices=["uniform", "block"], default="uniform")
    group.add_argument("--recompute-num-layers", type=positive, default=1, metavar="N")
    group.add_argument("--normalization", metavar="NAME")
    group.add_argument("--hidden-dropout", type=float, metavar="P")
    group.add_argument(
        "--lora-rank", type=positive, metavar="N", help="train only LoRA on the layers' linears"
    )


def size_in_bytes(text: str) -> int:
    """Reads a size such as 80GB. As on a device's data sheet, a GB is 2^30 bytes, like a GiB."""
    found = re.fullmatch(r"(\d{1,9}(?:\.\d{1,9})?) ?([KMGT])(?:I?B)?", text.upper())
    if not found or not float(found[1]):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size with its unit, such as 80GB")
    return int(float(found[1]) * _UNITS[found[2]])


def as_size(count: float) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.1f} MiB"
