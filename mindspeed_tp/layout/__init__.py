"""Decides which rank holds and computes what. It works on integers, and never imports torch."""

from mindspeed_tp.layout.heads import HeadLayout
from mindspeed_tp.layout.model import ModelLayout, ModelShape
from mindspeed_tp.layout.planner import plan
from mindspeed_tp.layout.split import Split

__all__ = ["HeadLayout", "ModelLayout", "ModelShape", "Split", "plan"]
