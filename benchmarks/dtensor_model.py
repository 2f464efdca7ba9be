"""The same model in plain torch, split by DTensor as in PyTorch's sequence-parallel recipe."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    loss_parallel,
    parallelize_module,
)

from mindspeed_tp.layout import ModelShape


def _norm(shape: ModelShape) -> nn.Module:
    return (nn.RMSNorm if shape.gated else nn.LayerNorm)(shape.hidden)


class Attention(nn.Module):
    def __init__(self, shape: ModelShape, length: int) -> None:
        super().__init__()
        self.head_size, self.rope, bias = shape.head_size, shape.gated, not shape.gated
        self.q = nn.Linear(shape.hidden, shape.heads * shape.head_size, bias)
        self.k = nn.Linear(shape.hidden, shape.groups * shape.head_size, bias)
        self.v = nn.Linear(shape.hidden, shape.groups * shape.head_size, bias)
        self.out = nn.Linear(shape.heads * shape.head_size, shape.hidden, bias)
        rates = 1e4 ** -(torch.arange(0, shape.head_size, 2) / shape.head_size)
        angles = torch.outer(torch.arange(length), rates)[:, None].cuda()
        self.turns = torch.polar(torch.ones_like(angles), angles)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (each(x).unflatten(-1, (-1, self.head_size)) for each in (self.q, self.k, self.v))
        if self.rope:
            q, k = self._rotate(q), self._rotate(k)
        q, k, v = (each.transpose(1, 2) for each in (q, k, v))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return self.out(mixed.transpose(1, 2).flatten(2))

    def _rotate(self, x: Tensor) -> Tensor:
        pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
        return torch.view_as_real(pairs * self.turns).flatten(-2).type_as(x)


class MLP(nn.Module):
    def __init__(self, shape: ModelShape) -> None:
        super().__init__()
        self.gate = nn.Linear(shape.hidden, shape.ffn, False) if shape.gated else None
        self.up = nn.Linear(shape.hidden, shape.ffn, not shape.gated)
        self.down = nn.Linear(shape.ffn, shape.hidden, not shape.gated)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x) if self.gate else F.gelu(self.up(x)))


class Layer(nn.Module):
    def __init__(self, shape: ModelShape, length: int) -> None:
        super().__init__()
        self.norm1, self.attention = _norm(shape), Attention(shape, length)
        self.norm2, self.mlp = _norm(shape), MLP(shape)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.norm1(x))
        return x + self.mlp(self.norm2(x))


def make_step(
    shape: ModelShape, layers: int, text: Tensor, dtype: torch.dtype
) -> Callable[[], None]:
    assert shape.vocabulary is not None
    mesh = init_device_mesh(text.device.type, (dist.get_world_size(),))
    embedding, norm = nn.Embedding(shape.vocabulary, shape.hidden), _norm(shape)
    output = nn.Linear(shape.hidden, shape.vocabulary, False)
    blocks = [Layer(shape, text.size(1) - 1) for _ in range(layers)]
    model = nn.Sequential(embedding, *blocks, norm, output).to(text.device, dtype)

    rows = Shard(1)
    for block in blocks:
        columns = ["attention.q", "attention.k", "attention.v", "mlp.up"] + [
            "mlp.gate"
        ] * shape.gated
        gather = PrepareModuleInput(input_layouts=rows, desired_input_layouts=Replicate())
        plan = {
            **dict.fromkeys(("norm1", "norm2"), SequenceParallel()),
            **dict.fromkeys(("attention", "mlp"), gather),
            **dict.fromkeys(columns, ColwiseParallel()),
            **dict.fromkeys(("attention.out", "mlp.down"), RowwiseParallel(output_layouts=rows)),
        }
        parallelize_module(block, mesh, plan)
    parallelize_module(
        embedding, mesh, RowwiseParallel(input_layouts=Replicate(), output_layouts=rows)
    )
    parallelize_module(norm, mesh, SequenceParallel())
    parallelize_module(output, mesh, ColwiseParallel(input_layouts=rows, use_local_output=False))
    output.weight = embedding.weight
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)

    def step() -> None:
        optimizer.zero_grad()
        with loss_parallel():
            F.cross_entropy(model(text[:, :-1]).flatten(0, 1), text[0, 1:]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    return step
