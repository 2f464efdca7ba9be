"""The Megatron versions that are tested, and each way in which their behaviour differs.

A function that has only moved, or gained an argument, is dealt with in its patch's declaration.
"""

from __future__ import annotations

import importlib
from functools import cache
from typing import NamedTuple

from packaging.version import Version

from mindspeed_tp.errors import PatchError

TESTED_VERSIONS = ("0.15.3", "0.16.1", "0.17.1", "0.18.2", "0.19.0", "0.19.2", "0.20.1", "0.21.0")


def megatron_version() -> Version:
    # Not the package metadata: that may describe a wheel which a checkout overrides.
    return Version(importlib.import_module("megatron.core").__version__)


class Releases(NamedTuple):
    since: str | None = None
    before: str | None = None

    def hold(self) -> bool:
        """Whether the Megatron in use is in this range of versions."""
        return _holds(self)


@cache
def _holds(releases: Releases) -> bool:
    release, (since, before) = Version(megatron_version().base_version), releases
    return release >= Version(since or "0") and (before is None or release < Version(before))


ALL = Releases()
TOO_OLD = Releases(before="0.15")


def require_recent() -> None:
    if TOO_OLD.hold():
        raise PatchError(
            f"mindspeed-tp needs megatron-core 0.15 or newer, not {megatron_version()}: run "
            "`pip install megatron-core==0.16.1`, or in a checkout `git checkout core_v0.16.1`, "
            "and see docs/migration.md for your checkpoint."
        )


# Collectives
REDUCE_SUMS_A_COPY = Releases(before="0.19")
IGNORES_THE_MARK_TO_SUM = Releases(before="0.21")

# Attention
RANKS_CAN_SHARE_A_GROUP = Releases(since="0.16")
SPLITS_GATES_OF_SHARED_GROUPS = Releases(since="0.17")
HAS_QK_CLIP = Releases(since="0.16")
WINDOW_REPLACES_MASK = Releases(before="0.20")
SINKS_ARE_NOT_MARKED_AS_SPLIT = Releases(before="0.21")
MLA_RESOLVES_ITS_NORMS = Releases(since="0.19")
MLA_PADS_PACKED_VALUES = Releases(since="0.18")
MLA_ROPE_KERNEL_OVERRUNS = Releases(before="0.20")

# Experts and multi-token prediction
LACKS_TARGETS_FOR_EXPERTS = Releases(before="0.16")
HAS_LEGACY_GROUPED_EXPERTS = Releases(before="0.17")
ROUTER_SCALES_BY_OWN_TOKENS = Releases(before="0.20")
ROUTER_SCALES_BY_RANKS = Releases(since="0.19")
ROUTER_TAKES_A_PADDING_MASK = Releases(since="0.16")
ROUTER_LOGS_OWN_Z_LOSS = Releases(before="0.19")
HAS_MOE_LOSS_TRACKER = Releases(before="0.18")
LOSS_TRACKER_ALWAYS_AVERAGES = Releases(before="0.16")
LOSS_TRACKER_FORGETS_MTP = Releases(before="0.17")
HAS_MOE_METRICS_TRACKER = Releases(since="0.18")
ROUTER_COUNTS_AFTER_SUMMING = Releases(before="0.20")
ROUTER_MASKS_ALONG_EXPERTS = Releases(before="0.20")
EXPERTS_TRUST_ROUTER_PADDING = Releases(since="0.18")
NAMES_EXPERTS_IN_METRICS = Releases(since="0.20")

# Other models
PATTERN_HAS_STAGES_AND_MTP = Releases(since="0.17")
HAS_ONLY_MAMBA_MODEL = Releases(before="0.18")
HAS_HYBRID_MODEL = Releases(since="0.18")
MAMBA_TAKES_PACKS = Releases(since="0.16")
MAMBA_HAS_BARE_CONVOLUTION = Releases(since="0.19")
MAMBA_FILLS_A_CACHE_IN_EVAL = Releases(since="0.20")
HAS_SPARSE_ATTENTION = Releases(since="0.16")
SPARSE_ATTENTION_IS_ABSORBED = Releases(since="0.19")
SUMS_THE_INDEXERS_GRADIENTS = Releases(since="0.16", before="0.19")
LLAVA_NEEDS_AN_EVEN_SEQUENCE = Releases(before="0.19")

# Optimizers and wrappers
OPTIMIZER_READS_PADDED_OFFSETS = Releases(before="0.20")
HAS_MUON = Releases(since="0.16")
MUON_HAS_OWN_BUILDER = Releases(since="0.16", before="0.17")
MUON_OWNERS_FOLLOW_THE_BUFFER = Releases(since="0.18")
FSDP_IS_A_CLASS = Releases(before="0.21")
FSDP_IS_A_FUNCTION = Releases(since="0.21")

# Checkpoints and data
HAS_ONE_FACTORY_FOR_SECTIONS = Releases(since="0.19")
FORKS_TO_SAVE = Releases(before="0.20")
ROPE_READS_EACH_DOCUMENT = Releases(before="0.20")
BATCH_IS_SHARED_IN_TRAINING = Releases(before="0.18")
BATCH_IS_SHARED_IN_CORE = Releases(since="0.18")

# megatron.training
TOKENIZER_IS_IN_TRAINING = Releases(before="0.17")
TOKENIZER_IS_IN_CORE = Releases(since="0.17")
TRAINING_NEEDS_TRITON_FOR_ONE_OPTION = Releases(since="0.16", before="0.17")
HAS_VOCAB_UTILS = Releases(since="0.19")
TAKES_AN_IMPORT_FOR_A_GPT = Releases(since="0.19", before="0.20")
COMPILES_LEGACY_KERNELS = Releases(before="0.17")
PREFERS_SECOND_TRACKER = Releases(since="0.21")
HAS_TRAIN_STATE = Releases(since="0.21")
