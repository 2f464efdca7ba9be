"""The model and the training settings of the demo."""

from dataclasses import dataclass

from mindspeed_tp.layout import ModelShape


@dataclass(frozen=True)
class Job:
    shape: ModelShape
    layers: int
    length: int
    steps: int
    bf16: bool = False
    seed: int = 1234
