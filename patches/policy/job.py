"""Process-wide settings that come from the flags of `megatron.training`."""

from __future__ import annotations

from dataclasses import dataclass, field

from mindspeed_tp.extras import Extras
from mindspeed_tp.layout import axes
from mindspeed_tp.layout.decision import Unaligned
from mindspeed_tp.layout.options import Options
from mindspeed_tp_patches.policy.provisional import Provisional


@dataclass
class Job:
    #: None in a program that does not use `megatron.training`.
    options: Options | None = None
    #: The decision for the model that the flags describe, if that gets the unaligned layers.
    decision: Unaligned | None = None
    provisional: Provisional | None = None
    #: Whether stock's local layers get our fused core attention.
    fuses_attention: bool = False
    resets_attention_mask: bool = False
    vocabulary_multiple: int = 128
    #: The padded vocabulary of the checkpoint that the job resumes.
    saved_vocabulary: int | None = None
    #: The padded vocabulary of a checkpoint with this job's tokenizer, also when fine-tuning.
    vocabulary_of_same_tokenizer: int | None = None
    #: MindSpeed's flags on the command line, each with its values.
    of_mindspeed: dict[str, list[str]] = field(default_factory=dict)
    extras: Extras = field(default_factory=Extras)
    #: RoPE settings from the flags, which Megatron's older scripts do not pass on to the model.
    interpolation_factor: int | None = None
    yarn: dict[str, object] = field(default_factory=dict)

    @property
    def masks_are_lengths(self) -> bool:
        """Whether the loader's masks travel as document lengths, which only our attention reads."""
        return (
            bool(self.decision and self.decision.uses_unaligned(axes.HEADS)) or self.fuses_attention
        )

    @property
    def masks_have_documents(self) -> bool:
        return self.masks_are_lengths and self.resets_attention_mask


job = Job()


def extras_of(config: object) -> Extras:
    return getattr(config, "mindspeed_tp_extras", None) or job.extras
