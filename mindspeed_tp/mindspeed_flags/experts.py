"""Translates MindSpeed-LLM's flags for the router and shared experts."""

from __future__ import annotations

from mindspeed_tp.mindspeed_flags.line import Line, Refusal

_KIND, _SCORES = "moe-router-load-balancing-type", "moe-router-score-function"
_SOFTMAX_FIRST, _SCALE = "moe-router-pre-softmax", "moe-router-topk-scaling-factor"
_GROUPS, _BIAS = ("moe-router-num-groups", "moe-router-group-topk"), "moe-router-enable-expert-bias"


def shared_experts(line: Line) -> None:
    count, size = line.number("n-shared-experts"), "moe-shared-expert-intermediate-size"
    if count and size not in line:
        width = "moe-ffn-hidden-size" if "moe-ffn-hidden-size" in line else "ffn-hidden-size"
        line.set(size, count * line.number(width))


def whole_experts(line: Line) -> None:
    ranks = line.number("tensor-model-parallel-size", 1)
    line.set("expert-model-parallel-size", line.number("expert-model-parallel-size", 1) * ranks)
    line.set("expert-tensor-parallel-size", 1)


def normalise_chosen(line: Line) -> None:
    """Translates --norm-topk-prob for `aux_loss`. `softmax_topk` reads that flag by itself."""
    if "num-experts" not in line or line.text(_KIND, "aux_loss") != "aux_loss":
        return
    chooses_by_group = _SOFTMAX_FIRST in line and _GROUPS[1] in line
    if line.number("moe-router-topk", 2) == 1 or chooses_by_group:
        raise Refusal(
            f"Megatron cannot normalise one expert's weight, or under --{_SOFTMAX_FIRST} with "
            "groups. Leave it out"
        )
    line.drop(_SOFTMAX_FIRST, _SCALE)  # MindSpeed-LLM divides the factor out again.


def sequence_loss(line: Line) -> None:
    """Refuses --seq-aux where MindSpeed-LLM reads it: with the load balancing type `none`."""
    if "num-experts" in line and line.text(_KIND) == "none":
        raise Refusal(f"Its loss is not Megatron's. For that one, use --{_KIND} seq_aux_loss")


def softmax_topk(line: Line) -> None:
    if _BIAS in line:
        raise Refusal(f"Megatron has no expert bias for a softmax. Use --{_SCORES} sigmoid")
    line.drop(_SOFTMAX_FIRST, _SCORES, *_GROUPS)
    line.set(_KIND, "none")
    if "norm-topk-prob" not in line:
        line.set(_SOFTMAX_FIRST)


def pai_aux_loss(line: Line) -> None:
    line.drop(_SCORES, _SCALE, _BIAS, *_GROUPS)  # That router reads none of them.
    line.set(_KIND, "aux_loss")
    line.set(_SOFTMAX_FIRST)
