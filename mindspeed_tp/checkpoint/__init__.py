"""Converts Hugging Face models to and from Megatron checkpoints or models. Needs the extra `hf`."""

from mindspeed_tp.checkpoint.convert import export_hf, import_hf
from mindspeed_tp.checkpoint.live import gpt_from_hf, load_hf, save_hf

__all__ = ["export_hf", "gpt_from_hf", "import_hf", "load_hf", "save_hf"]
