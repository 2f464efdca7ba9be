"""Reads Megatron's `--moe-layer-freq` and `--linear-attention-freq`, without running any code."""

from __future__ import annotations

import ast

from mindspeed_tp.hf.options import OPTIONS


def layer_kinds(flag: str, text: str, layers: int) -> list[int]:
    """Returns 1 for each layer of the flag's kind, from a period or a list (`[0]*3+[1]*58`)."""
    try:
        match ast.parse(text.strip(), mode="eval").body:
            case ast.Constant(int(every)) if every > 0 and flag == "--moe-layer-freq":
                return [int(layer % every == 0) for layer in range(layers)]
            case ast.Constant(int(every)) if every > 0:  # The last of each period is attention.
                return OPTIONS["linear_attention_freq"].canonical(every, layers)
            case pattern if len(kinds := _kinds(pattern, layers)) == layers:
                return kinds
    except (SyntaxError, TypeError, ValueError, OverflowError, RecursionError):
        pass
    raise ValueError(
        f"{flag} is {text!r:.80}. Give a number above 0, or a 0 or a 1 for each of the "
        f"{layers} layers, as in [0]+[1]*{layers - 1}."
    )


def _kinds(pattern: ast.expr, limit: int) -> list[int]:
    match pattern:
        case ast.List(entries) if set(values := list(map(ast.literal_eval, entries))) <= {0, 1}:
            return values
        case ast.BinOp(first, ast.Add(), second):
            return _kinds(first, limit) + _kinds(second, limit)
        case ast.BinOp(part, ast.Mult(), ast.Constant(int(times))):
            if len(once := _kinds(part, limit)) * times <= limit:
                return once * times
        case ast.BinOp(ast.Constant() as count, ast.Mult(), ast.List() | ast.BinOp() as part):
            return _kinds(ast.BinOp(part, ast.Mult(), count), limit)
    raise ValueError
