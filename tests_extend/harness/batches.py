"""The data of a `Case`, and the forward step that takes it."""

import inspect
from functools import partial

import torch
import torch.nn.functional as F
from megatron.core import parallel_state, utils
from megatron.core.models.multimodal.llava_model import DEFAULT_IMAGE_TOKEN_INDEX
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.tensor_parallel import reduce_from_tensor_model_parallel_region
from torch.utils._pytree import tree_map_only

from mindspeed_tp.ops.attention.document_mask import DocumentMask
from tests_extend.harness.other_models import PICTURE

_PER_TOKEN = {"input_ids", "labels", "position_ids", "padding_mask"}


def make_batch(case, step, index):
    length = case.lengths[index % len(case.lengths)]
    generator = torch.Generator().manual_seed(1000 * step + index)
    text = torch.randint(case.vocabulary, (case.batch, length + 1), generator=generator)
    # Equal starts give equal scores, and rounding would choose which token to drop.
    if case.config.get("moe_expert_capacity_factor"):
        text[:, :2] = (torch.arange(case.batch)[:, None] + torch.arange(2)) % case.vocabulary
    batch = {
        "input_ids": text[:, :-1],
        "labels": text[:, 1:],
        "position_ids": torch.arange(length).expand(case.batch, -1),
        "attention_mask": _make_mask(case, length, generator),
    }
    if case.padding_mask:
        batch["padding_mask"] = (
            torch.arange(length) >= length - 1 - torch.arange(case.batch)[:, None]
        )
    if case.config.get("mrope_section"):
        batch["position_ids"] = torch.randint(9, (3, case.batch, length), generator=generator)
    if case.packs:
        batch |= _packing(*zip(*case.packs[index % len(case.packs)], strict=True))
    adapt = {"bert": _for_bert, "t5": _for_t5, "clip": _for_clip, "llava": _for_llava}
    if case.kind in adapt:
        batch = adapt[case.kind](batch, case, generator)
    return tree_map_only(torch.Tensor, lambda tensor: tensor.cuda(), batch)


def _for_bert(batch, case, generator):
    ids = batch["input_ids"]
    is_real = torch.rand(ids.shape, generator=generator) < 0.8
    if case.te_spec:  # TE's fused kernels take padding only on the right.
        is_real[:, 0] = True
        is_real = is_real.sort(descending=True).values
    return {
        "input_ids": ids,
        "attention_mask": is_real.long(),
        "tokentype_ids": ids % 2,
        "lm_labels": batch["labels"],
    }


def _for_t5(batch, case, generator):
    length = batch["input_ids"].size(1)
    source = length + 4 if length % 4 == 0 else 2 * length + 1
    padding = torch.arange(source) >= source - torch.arange(case.batch)[:, None, None, None]
    masks = padding.expand(-1, -1, source, -1), padding.expand(-1, -1, length, -1)
    if case.te_spec:  # as Megatron's dataset makes them for TE
        masks = padding, (torch.zeros(case.batch, 1, 1, length, dtype=torch.bool), padding)
    return {
        "encoder_input_ids": torch.randint(
            case.vocabulary, (case.batch, source), generator=generator
        ),
        "decoder_input_ids": batch["input_ids"],
        "encoder_attn_mask": masks[0],
        "decoder_attn_mask": batch["attention_mask"],
        "encoder_decoder_attn_mask": masks[1],
        "lm_labels": batch["labels"],
    }


def _for_clip(batch, case, generator):
    return {
        "x": torch.randn(case.batch, 3, PICTURE["img_h"], PICTURE["img_w"], generator=generator)
    }


def _for_llava(batch, case, generator):
    ids = batch["input_ids"].clone()
    ids[:, 2] = DEFAULT_IMAGE_TOKEN_INDEX
    images = _for_clip(batch, case, generator)["x"]
    return batch | {"input_ids": ids, "images": images, "loss_mask": torch.ones(ids.shape)}


def own_positions(lengths):
    """This context-parallel rank's tokens: of each document, two chunks in Megatron's order."""
    ranks, positions = parallel_state.get_context_parallel_world_size(), torch.arange(sum(lengths))
    if ranks == 1:
        return positions.cuda()
    rank = parallel_state.get_context_parallel_rank()
    chunks = [document.chunk(2 * ranks) for document in positions.split(lengths)]
    return torch.cat([each[n] for each in chunks for n in (rank, -1 - rank)]).cuda()


def own_context(batch):
    """This context-parallel rank's part, as Megatron cuts it."""
    names = inspect.signature(utils.get_batch_on_this_cp_rank).parameters
    options = dict.fromkeys(names.keys() & {"is_hybrid_cp", "dynamic_cp"}, False)
    options["cp_group"] = parallel_state.get_context_parallel_group()
    return utils.get_batch_on_this_cp_rank(batch, **options)


def _own_context(batch, counted):
    packing, mask = batch.get("packed_seq_params"), batch["attention_mask"]
    lengths = packing.cu_seqlens_q_padded.diff().tolist() if packing else [batch["labels"].size(1)]
    own = own_positions([length for length in lengths if length])
    cut = {name: batch[name][:, own] for name in batch.keys() & _PER_TOKEN}
    if isinstance(mask, DocumentMask):
        cut |= own_context({"attention_mask": mask})
    elif mask is not None and mask.dim() == 4 and mask.size(2) > 1:
        cut["attention_mask"] = mask[:, :, own]
    return batch | cut, counted if counted is ... else counted[:, own]


def _make_mask(case, length, generator):
    if case.mask is None:
        return None
    if case.mask.startswith("documents"):
        lengths = tuple(_document_lengths(length))
        mask = DocumentMask((lengths, (length,), lengths[::-1])[: case.batch])
        if "read on rank 0" in case.mask and torch.distributed.get_rank() == 0:
            assert mask.any()
        return mask.clone()
    future = torch.ones(1, 1, length, length, dtype=torch.bool).triu(1)
    padding = torch.arange(length) < torch.arange(1, case.batch + 1)[:, None, None, None]
    random = torch.rand(case.batch, 1, length, length, generator=generator) < 0.5
    if case.te_spec:  # Else it may look as if True meant "keep".
        random[..., 0, -1], random[..., -1, -1] = True, False
    return {
        "causal": future,
        "open": torch.zeros_like(future),
        "keys only": padding,
        "left padding": future | padding,  # its first queries see nothing at all
        "random": random,
        "per head": torch.rand(1, case.heads, length, length, generator=generator) < 0.7,
        # The forms that frameworks give Transformer Engine:
        "no padding": torch.zeros_like(padding),
        "right padding": padding.flip(-1),
        "square": future[0, 0] | (torch.arange(length) < torch.arange(length)[:, None] // 3 * 3),
        "real tokens": ~padding.flip(-1)[:, 0, 0],
        "floats": future * -1e4,
        "keep": ~future,
        "dummy": torch.ones(1, dtype=torch.bool),
    }[case.mask]


def _document_lengths(length):
    return [size for size in (length // 2, 1, length - length // 2 - 1) if size]


def _packing(lengths, widths, padded=True):
    """The inputs that say that a row has documents of `lengths`, in slots of `widths`."""
    ends, slots = (torch.tensor([0, *sizes]).cumsum(0).int().cuda() for sizes in (lengths, widths))
    packing = PackedSeqParams(
        qkv_format="thd",
        **dict.fromkeys(("cu_seqlens_q", "cu_seqlens_kv"), ends),
        **dict.fromkeys(("cu_seqlens_q_padded", "cu_seqlens_kv_padded"), slots if padded else None),
        **dict.fromkeys(("max_seqlen_q", "max_seqlen_kv"), max(widths)),
    )
    positions = torch.cat([torch.arange(n) for n in widths])[None].cuda()
    return {"packed_seq_params": packing, "position_ids": positions}


def _packed(batch, padded):
    """The batch as documents in one row."""
    lengths = _document_lengths(batch["labels"].size(1))
    # Context parallelism on up to 3 ranks needs multiples of 12.
    widths = [n + 12 - n % 12 if padded else n for n in lengths]

    def spread(row):
        pieces = zip(row.split(lengths, dim=1), widths, strict=True)
        return torch.cat([F.pad(piece, (0, n - piece.size(1))) for piece, n in pieces], dim=1)

    changes = {name: spread(batch[name]) for name in ("input_ids", "labels")}
    return batch | changes | _packing(lengths, widths, padded)


def _documents_of(batch):
    """Each document's tokens and slot."""
    if packing := batch.get("packed_seq_params"):
        ends, slots = packing.cu_seqlens_q, packing.cu_seqlens_q_padded
        return ends.diff().tolist(), (ends if slots is None else slots).diff().tolist()
    return (_document_lengths(batch["labels"].size(1)),) * 2


def _counted(batch):
    """Which tokens count in the loss: the padding of a pack does not."""
    if "packed_seq_params" not in batch:
        return ...
    runs = [torch.arange(slot) < n for n, slot in zip(*_documents_of(batch), strict=True)]
    return torch.cat(runs)[None].cuda()


def _documents_apart(run, batch):
    """Each document by itself. An empty one runs a token of its padding, which does not count."""
    lengths, slots = _documents_of(batch)
    ids, labels = (batch[name].split(slots, 1) for name in ("input_ids", "labels"))
    losses = []
    for x, y, length, slot in zip(ids, labels, lengths, slots, strict=True):
        if n := min(max(length, 1), slot):
            alone = {"input_ids": x[:, :n], "labels": y[:, :n], "attention_mask": None}
            positions = torch.arange(n).expand(len(x), -1).cuda()
            losses.append(F.pad(run(alone | {"position_ids": positions}), (0, slot - n)))
    return torch.cat(losses, 1)


def loss_by_rank_times_width(logits, labels):
    """The cross entropy of `[batch, sequence, width]` shards, as frameworks write it for stock."""
    group, width = parallel_state.get_tensor_model_parallel_group(), logits.size(-1)
    peak = logits.detach().amax(-1, keepdim=True)
    torch.distributed.all_reduce(peak, torch.distributed.ReduceOp.MAX, group)
    logits, column = logits - peak, labels - group.rank() * width
    picked = logits.gather(-1, column.clamp(0, width - 1)[..., None])[..., 0]
    terms = torch.stack([logits.exp().sum(-1), picked.where((column >= 0) & (column < width), 0)])
    total, target = reduce_from_tensor_model_parallel_region(terms)
    return total.log() - target


def with_own_loss(model):
    """Makes the model one of a subclass that has that loss."""

    class WithOwnLoss(type(model)):
        def compute_language_model_loss(self, labels, logits):
            return loss_by_rank_times_width(logits.transpose(0, 1), labels)

    model.__class__ = WithOwnLoss


def _run(case, model, batch):
    if case.own_loss != "outside" or not utils.unwrap_model(model).post_process:
        return model(**batch)
    return loss_by_rank_times_width(model(**batch | {"labels": None}), batch["labels"])


def forward_step(case, batches, model, return_schedule_plan=False):
    batch = next(batches)
    run = partial(_run, case, model.build_schedule_plan if return_schedule_plan else model)
    tokens = batch.get("labels", batch.get("lm_labels", batch.get("x"))).numel()
    if case.documents in ("packed", "padded"):
        batch = _packed(batch, padded=case.documents == "padded")
    counted = _counted(batch)
    if parallel_state.get_context_parallel_world_size() > 1:
        batch, counted = _own_context(batch, counted)
    output = _documents_apart(run, batch) if case.documents == "apart" else run(batch)
    if case.kind == "clip":
        output = output.square()
    elif case.kind == "llava":
        output = output[0] * output[1]  # its loss mask
    elif isinstance(output, tuple):  # BERT's second head
        output = output[0] + output[1].square().mean()

    def loss_function(token_losses):
        losses = token_losses[counted].float()
        report = {"loss": losses.sum().detach() / tokens}
        if case.config.get("calculate_per_token_loss"):
            return losses.sum(), torch.tensor(losses.numel(), dtype=torch.int).cuda(), report
        return losses.sum() / tokens, report

    return output, loss_function
