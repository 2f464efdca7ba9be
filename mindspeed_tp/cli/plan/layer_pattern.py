"""Reads Megatron's `--moe-layer-freq` without running it as code."""

from __future__ import annotations

import ast
from collections import Counter


def expert_layers(text: str, layers: int) -> int:
    """For every so many layers, as in `2`, or for a pattern, as in `[0]*3+[1]*58`."""
    try:
        match ast.parse(text.strip(), mode="eval").body:
            case ast.Constant(int(every)) if every > 0:
                return -(-layers // every)
            case pattern if (kinds := _kinds(pattern)).total() == layers:
                return kinds[1]
    except (SyntaxError, TypeError, ValueError, RecursionError):
        pass
    raise ValueError(
        f"--moe-layer-freq is {text!r:.80}. Give a number above 0, or a 0 or a 1 for each of the "
        f"{layers} layers, as in [0]+[1]*{layers - 1}."
    )


def _kinds(pattern: ast.expr) -> Counter[int]:
    match pattern:
        case ast.List(entries) if set(values := list(map(ast.literal_eval, entries))) <= {0, 1}:
            return Counter(values)
        case ast.BinOp(first, ast.Add(), second):
            return _kinds(first) + _kinds(second)
        case ast.BinOp(part, ast.Mult(), ast.Constant(int(times))):
            return Counter({kind: count * times for kind, count in _kinds(part).items()})
        case ast.BinOp(ast.Constant() as count, ast.Mult(), ast.List() | ast.BinOp() as part):
            return _kinds(ast.BinOp(part, ast.Mult(), count))
    raise ValueError
