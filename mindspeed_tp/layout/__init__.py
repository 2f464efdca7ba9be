"""Who holds what. Integer arithmetic only: nothing here imports torch."""

from mindspeed_tp.layout.heads import GroupShare, HeadLayout
from mindspeed_tp.layout.model import ModelLayout, ModelShape
from mindspeed_tp.layout.planner import plan
from mindspeed_tp.layout.split import Partition, Split

__all__ = ["GroupShare", "HeadLayout", "ModelLayout", "ModelShape", "Partition", "Split", "plan"]
