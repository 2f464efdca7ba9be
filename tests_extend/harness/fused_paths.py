"""On the CPU, the code that leads to an accelerator's kernels, so that its values can be compared.

The packed kernel is a stand-in, written from the source of torch's flash attention.
"""

from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import pairwise
from unittest.mock import patch

import torch

from mindspeed_tp.backends.kernels import available, packed_attention, pointwise
from mindspeed_tp.backends.kernels.optimizer import FusedAdamW
from mindspeed_tp.environment import KERNELS
from mindspeed_tp_patches.devices import grouped_experts, npu, syncs
from mindspeed_tp_patches.engine import registry
from mindspeed_tp_patches.engine.manager import PatchManager

_WRAPPERS = npu.rotate, npu.fuse_adamw, syncs.gradient_norm, grouped_experts.run_together
#: What each job calls if it takes the fused path.
_ENTRIES = {
    "packed-attention": (packed_attention, "packed_attention"),
    "rope": (pointwise, "rotate"),
    "experts": (grouped_experts, "expert_gemm"),
    "adamw": (FusedAdamW, "_update"),
    "gradient-norm": (syncs, "joint_norm"),
}


def flash_attention(q, k, v, q_ends, k_ends, most_q, most_k, *, dropout_p, scale, **options):
    window_size = options["window_size_left"], options["window_size_right"]
    assert (q_ends[-1], k_ends[-1]) == (len(q), len(k))
    assert (q_ends.diff().max(), k_ends.diff().max()) == (most_q, most_k)
    assert q_ends.diff().min() > 0 and options["is_causal"] == (window_size == (-1, 0))
    k, v = (each.repeat_interleave(q.size(1) // k.size(1), dim=1) for each in (k, v))
    before, after = (len(k) if reach == -1 else reach for reach in window_size)
    outputs = []
    for (a, b), (c, d) in zip(pairwise(q_ends.tolist()), pairwise(k_ends.tolist()), strict=True):
        ahead = torch.arange(c - d, 0) - torch.arange(a - b, 0)[:, None]  # counted from the ends
        scores = torch.einsum("qhd,khd->hqk", q[a:b], k[c:d]) * scale
        weights = scores.masked_fill((ahead > after) | (ahead < -before), -torch.inf).softmax(-1)
        outputs.append(
            torch.einsum("hqk,khd->qhd", torch.dropout(weights, dropout_p, True), v[c:d])
        )
    return [torch.cat(outputs)]


@dataclass(frozen=True)
class FusedPaths:
    """A `Case`'s program. It fails unless the run takes the fused path for `job`, or not."""

    job: str
    #: None where only some ranks take it.
    is_taken: bool | None = True

    def apply_to(self, model):
        """Nothing about the model changes."""

    @contextmanager
    def in_this_process(self):
        manager, patches = PatchManager(), registry.declared_patches()
        with ExitStack() as stack:
            for owner, name, replacement in (
                (available, "_chosen", lambda device: KERNELS),
                (npu, "chosen", lambda device: KERNELS),
                (packed_attention, "_flash_attention", flash_attention),
                (packed_attention, "fits", lambda *_: True),
            ):
                stack.enter_context(patch.object(owner, name, replacement))
            owner, name = _ENTRIES[self.job]
            watching = patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))
            entry = stack.enter_context(watching)
            stack.callback(manager.undo)
            manager.apply(
                registry.resolve(e for e in patches if e.device == "npu" and e.wrapper in _WRAPPERS)
            )
            yield
        assert self.is_taken in (None, entry.called)
