"""What Transformer Engine's attention computes, in plain torch: the oracle for its masks."""

import torch
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.utils import is_layer_window_attention

from mindspeed_tp.backends.libraries import has_te

#: The forms of `Case.mask` that do not say which keys are hidden. The last is True for "keep".
UNREADABLE = ("real tokens", "floats", "keep")


class ReferenceAttention(MegatronModule):
    """For one rank. It hides what it is given: its batches leave out the masks that TE ignores."""

    def __init__(self, config, layer_number, attn_mask_type, softmax_scale=None, **_):
        super().__init__(config)
        self.scale = softmax_scale or config.kv_channels**-0.5
        windowed = is_layer_window_attention(
            config.window_size, config.window_attn_skip_freq, layer_number
        )
        self.window = config.window_size if windowed else None
        self.softmax_offset = None
        if config.softmax_type != "vanilla":
            zeros = torch.zeros(config.num_attention_heads).cuda()
            learned = config.softmax_type == "learnable"
            self.softmax_offset = (
                torch.nn.Parameter(config.init_method(zeros)) if learned else zeros
            )

    def forward(self, query, key, value, attention_mask, attn_mask_type, **_):
        ratio, kind = query.size(2) // key.size(2), attn_mask_type.name
        key, value = key.repeat_interleave(ratio, 2), value.repeat_interleave(ratio, 2)
        ahead = (torch.arange(len(key)) - torch.arange(len(query))[:, None]).cuda()
        hidden = ahead > (0 if "causal" in kind else len(key))
        if self.window:
            hidden = hidden | (ahead < -self.window[0]) | (ahead > self.window[1])
        if attention_mask is not None:
            hidden = hidden | attention_mask
            if "padding" in kind and attention_mask.shape[-2] == 1:
                hidden = hidden | attention_mask.mT

        scores = torch.einsum("qbhd,kbhd->bhqk", query, key) * self.scale
        scores = scores.masked_fill(hidden, -1e30)
        if self.softmax_offset is not None:
            sinks = self.softmax_offset[:, None, None].expand(*scores.shape[:-1], 1)
            scores = torch.cat([scores, sinks], dim=-1)
        probabilities = scores.softmax(-1)[..., : len(key)].masked_fill(hidden, 0)
        return torch.einsum("bhqk,kbhd->qbhd", probabilities, value).flatten(2)


def te_is_the_oracle(case):
    """Where TE is there, and all its backends agree on what the case's mask means."""
    window = case.config.get("window_size")
    plain = case.mask in (None, "causal") and case.mask_type == "causal"
    # TE cannot tell the layout of a single token's query, key and value.
    lengths = [tokens for pack in case.packs for tokens, _ in pack] or case.lengths
    single = case.batch == 1 and min(lengths) <= 1
    return has_te() and plain and not (window and window[1]) and not single


def ignores_mask(case):
    """Whether TE's meaning of this case's mask is that of no mask."""
    unread = case.mask in UNREADABLE and case.mask_type in ("causal", "causal_bottom_right")
    return unread or case.mask == "dummy" or case.mask_type == "no_mask"


def refuses_mask(case):
    """The refusals in the table of masks in docs/support.md."""
    if not case.te_spec or case.mask not in UNREADABLE or ignores_mask(case):
        return False
    return (case.mask, case.mask_type) != ("keep", "arbitrary")
