"""Corrects ms-swift's losses that depend on the TP size, also on stock's layers."""

from __future__ import annotations

import pkgutil
from contextvars import ContextVar
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.utils import get_model_config
from torch import Tensor
from torch.nn import Module

from mindspeed_tp.backends.from_host import to_device
from mindspeed_tp.collectives import functions
from mindspeed_tp.layout import Split
from mindspeed_tp.layout.alternatives import round_up
from mindspeed_tp.ops.attention.assembly import assembled
from mindspeed_tp.ops.logits import with_spare_columns
from mindspeed_tp_patches.engine import Call, patch
from mindspeed_tp_patches.engine.versions import ROUTER_TAKES_A_PADDING_MASK
from mindspeed_tp_patches.frameworks import routers

ON_RAY = "swift.ray.megatron.loss.gkd:GKDLoss"
SIZES = "Records the sizes of the vocabularies, which a shard's width does not tell."
PADDING = "The routers count the padding of a packed batch."

#: While a distillation loss is computed: the student's vocabulary and the teacher's.
_vocabularies: ContextVar[tuple[int, int] | None] = ContextVar("vocabularies", default=None)


def _distil(call: Call, student: Module, teacher: Module) -> object:
    ours, theirs = (get_model_config(each).padded_vocab_size for each in (student, teacher))
    token = _vocabularies.set((ours, theirs))
    try:
        return call()
    finally:
        _vocabularies.reset(token)


@patch("swift.megatron.trainers.gkd_trainer:MegatronGKDTrainer.loss_func", reason=SIZES)
def distil(call: Call, trainer: Any) -> object:
    teachers = trainer.teacher_models
    return _distil(call, trainer.unwrapped_models[0], teachers[0]) if teachers else call()


@patch(f"{ON_RAY}.compute_teacher_logits", reason=SIZES)
def record_teacher(call: Call, loss: Any, teacher_model: Module) -> object:
    loss.mindspeed_tp_teacher = teacher_model
    return call()


@patch(f"{ON_RAY}.loss_func", reason=SIZES)
def distil_on_ray(call: Call, loss: Any, model: Module | None) -> object:
    teacher = getattr(loss, "mindspeed_tp_teacher", None)
    return call() if teacher is None or model is None else _distil(call, model, teacher)


@patch(
    "swift.rlhf_trainers.gkd_loss:_align_vocab",
    reason="It aligns two vocabularies shard by shard, and so compares different tokens.",
)
def align_vocabularies(
    call: Call, student_logits: Tensor, teacher_logits: Tensor
) -> tuple[Tensor, Tensor]:
    """Aligns two vocabularies. As on one rank, a token that one lacks gets the other's logit.

    The loss sums over the tokens, so any rank may have a token, as long as it has both its logits.
    """
    sizes = _vocabularies.get()
    if sizes is None or sizes[0] == sizes[1]:
        return call()
    group = parallel_state.get_tensor_model_parallel_group()
    if group.size() == 1:
        return call()
    students = _rows(sizes[0], student_logits.size(-1), group.size())
    teachers = _rows(sizes[1], teacher_logits.size(-1), group.size())

    def common_tokens(rank: int) -> list[range]:
        rows = range(students.rows(rank).start, min(students.rows(rank).stop, teachers.total))
        return [rows] if rows else []

    student = student_logits[..., : students.sizes[group.rank()]]
    teacher = teacher_logits[..., : teachers.sizes[group.rank()]]
    common = assembled(teacher, teachers, common_tokens, group)
    students_only = student[..., sum(each.size(-1) for each in common) :]
    teachers_only = teacher[..., max(students.total - teachers.starts[group.rank()], 0) :]
    student = torch.cat([student, teachers_only], dim=-1)
    teacher = torch.cat([*common, students_only, teachers_only], dim=-1)
    width = max(student.size(-1), 1)  # The loss takes each shard's maximum.
    return with_spare_columns(student, width), with_spare_columns(teacher, width)


def _rows(tokens: int, width: int, ranks: int) -> Split:
    """Returns how many real tokens each rank has, in logits that begin at rank x width."""
    return Split(tuple(min(max(tokens - rank * width, 0), width) for rank in range(ranks)))


@patch(
    "swift.megatron.trainers.utils:prepare_batch",
    releases=ROUTER_TAKES_A_PADDING_MASK,
    reason=PADDING,
)
def record_padding(call: Call, args: Any, data: dict[str, Any]) -> dict[str, Any]:
    """Records the document lengths of a padded batch while they are still on the host."""
    lengths, positions = data.get("seq_lens"), data.get("position_ids")
    batch = call()
    packing = batch.get("packed_seq_params")
    if packing is None or not lengths or positions is None or sum(lengths) == positions.size(-1):
        return batch
    cp_layout = getattr(args, "cp_partition_mode", "zigzag")
    packing.mindspeed_tp_padding = lengths, positions.size(-1), cp_layout
    return batch


@patch(
    "mcore_bridge.model.gpt_model:GPTModel.forward",
    releases=ROUTER_TAKES_A_PADDING_MASK,
    reason=PADDING,
)
def mask_padding(
    call: Call,
    model: Any,
    packed_seq_params: PackedSeqParams | None,
    extra_block_kwargs: dict | None,
) -> object:
    padding = getattr(packed_seq_params, "mindspeed_tp_padding", None)
    if packed_seq_params is None or padding is None or not routers.count_tokens(model.config):
        return call()
    lengths, tokens, cp_layout = padding
    ends, cp_size = packed_seq_params.cu_seqlens_q, model.config.context_parallel_size
    mask, start = torch.ones(1, tokens, dtype=torch.bool, device="cpu"), 0
    for length in lengths:  # Context parallelism pads each document, and TP only the last.
        mask[:, start : start + length] = False
        start += round_up(length, 2 * cp_size) if cp_size > 1 else length
    mask = to_device(mask, ends.device)
    if cp_size > 1:
        mask = pkgutil.resolve_name("mcore_bridge:split_cp_inputs")(mask, ends, 1, cp_layout)
    mask = routers.own_tokens(mask, model.config, model.pg_collection.tp)
    return call(extra_block_kwargs={"padding_mask": mask} | (extra_block_kwargs or {}))


@patch(
    "mcore_bridge.model.mm_gpts.qwen3_vl:Qwen3VL_Vit._get_inputs_embeds",
    reason="Each rank sends the vision tower's deep features the gradient of its own tokens alone.",
)
def sum_gradients_of_deep_features(call: Call, tower: Any, visual: Module) -> object:
    group = parallel_state.get_tensor_model_parallel_group()

    def summed(module: Module, inputs: object, output: Any) -> None:
        features = output[1] if isinstance(output, tuple) else output.deepstack_features
        features[:] = [functions.sum_gradients(each, group) for each in features]

    if not tower.config.sequence_parallel or group.size() == 1:
        return call()
    with visual.register_forward_hook(summed):
        return call()
