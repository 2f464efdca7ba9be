"""The causal convolution and the recurrence of a mixer, in plain torch.

The recurrence works on chunks of tokens. Within a chunk it is a few matrix products, and only one
state is kept for each chunk, so its memory is linear in the sequence.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

CHUNK = 64


def causal_convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None, positions: Tensor | None
) -> Tensor:
    """Convolves each channel of `[batch, tokens, channels]` with its row of `[channels, width]`.

    `positions` has each token's place in its document, `[tokens]`, if there are several documents.
    """
    width, tokens = weight.size(1), x.size(1)
    padded = F.pad(x, (0, 0, width - 1, 0))
    total = x.new_zeros((), dtype=_exact(x)) if bias is None else bias.to(_exact(x))
    for back in range(width):
        earlier = padded.narrow(1, width - 1 - back, tokens)
        if positions is not None and back:
            earlier = earlier * (positions >= back)[:, None]
        total = total + earlier * weight[:, width - 1 - back].to(total.dtype)
    return total.to(x.dtype)


def gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    positions: Tensor | None,
) -> Tensor:
    """Runs `S = a S + beta k (v - a k S)` over the tokens, and returns each token's `q S`.

    `query` and `key` are `[batch, tokens, heads, state size]`, and `value` and the result are
    `[batch, tokens, heads, head size]`. `log_decay`, the logarithm of `a`, and `beta` are
    `[batch, tokens, heads]`. `S` starts at zero in each document.
    """
    if positions is not None:
        log_decay = log_decay.masked_fill((positions == 0)[:, None], -torch.inf)
    inputs = query, key, value, log_decay[..., None], beta[..., None]
    q, k, v, log_a, b = (_in_chunks(each.to(_exact(value))) for each in inputs)
    between, from_start = _decays(log_a)
    # Token i writes u_i = beta_i (v_i - what the state holds for k_i). That state is the chunk's
    # first one, and the writes of the chunk's earlier tokens: a triangular system for the u.
    earlier = (b * (k @ k.mT) * between).tril(-1)
    known = b * torch.cat([v, k * from_start], dim=-1)
    solved = torch.linalg.solve_triangular(earlier, known, upper=False, unitriangular=True)
    from_values, from_state = solved.split([v.size(-1), k.size(-1)], dim=-1)

    to_end = (k * between[..., -1, :, None]).mT
    state, states, writes = k.new_zeros(*k.shape[1:3], k.size(-1), v.size(-1)), [], []
    for of_values, of_state, keys, decay in zip(
        from_values, from_state, to_end, from_start[..., -1:, :], strict=True
    ):
        states.append(state)
        writes.append(of_values - of_state @ state)
        state = decay * state + keys @ writes[-1]
    output = (q * from_start) @ torch.stack(states) + (q @ k.mT * between) @ torch.stack(writes)
    return _in_tokens(output)[:, : value.size(1)].to(value.dtype)


def state_space(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, positions: Tensor | None
) -> Tensor:
    """Runs `S = a S + k v` over the tokens, and returns each token's `q S`.

    The shapes are those of `gated_delta_rule`, but several heads may share a query and a key.
    """
    if positions is not None:
        log_decay = log_decay.masked_fill((positions == 0)[:, None], -torch.inf)
    inputs = query, key, value, log_decay[..., None]
    q, k, v, log_a = (  # [chunks, batch, groups, heads of a group or 1, CHUNK, size]
        _in_chunks(each.to(_exact(value))).unflatten(2, (key.size(2), -1)) for each in inputs
    )
    between, from_start = _decays(log_a)
    added = k.mT @ (v * between[..., -1, :, None])
    state, states = torch.zeros_like(added[0]), []
    for of_chunk, decay in zip(added, from_start[..., -1:, :], strict=True):
        states.append(state)
        state = decay * state + of_chunk
    output = q @ torch.stack(states) * from_start + (q @ k.mT * between) @ v
    return _in_tokens(output.flatten(2, 3))[:, : value.size(1)].to(value.dtype)


def _exact(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def _in_chunks(x: Tensor) -> Tensor:
    """Turns `[batch, tokens, heads, size]` into `[chunks, batch, heads, CHUNK, size]`."""
    chunk = min(CHUNK, x.size(1))
    padded = F.pad(x, (0, 0, 0, 0, 0, -x.size(1) % chunk))
    return padded.unflatten(1, (-1, chunk)).permute(1, 0, 3, 2, 4)


def _in_tokens(x: Tensor) -> Tensor:
    return x.permute(1, 0, 3, 2, 4).flatten(1, 2)


def _decays(log_a: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the decay from token j to token i, `[..., i, j]`, and from before the chunk to i.

    Each sum has only its own terms. A difference of running sums would lose digits, and could not
    take the infinities that end a document.
    """
    size = log_a.size(-2)
    is_later = torch.ones(size, size, dtype=torch.bool, device=log_a.device).tril(-1)
    sums = torch.where(is_later, log_a, 0).cumsum(-2)
    return sums.exp().tril(), log_a.cumsum(-2).exp()
