"""Who holds what. Integer arithmetic only: nothing here imports torch."""

from mindspeed_tp.layout.heads import HeadLayout
from mindspeed_tp.layout.model import ModelLayout, ModelShape
from mindspeed_tp.layout.planner import plan
from mindspeed_tp.layout.split import Partition, Split

__all__ = ["HeadLayout", "ModelLayout", "ModelShape", "Partition", "Split", "plan"]
