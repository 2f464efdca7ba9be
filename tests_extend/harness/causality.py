"""Checks causality with no oracle: change a later token, and the earlier logits stay."""

from dataclasses import replace

import torch
from megatron.core import parallel_state
from megatron.core.utils import unwrap_model

from tests_extend.commons import assert_close
from tests_extend.harness.batches import make_batch, own_positions
from tests_extend.harness.ranks import run_on
from tests_extend.harness.training import Trainer, set_up


def is_causal(case):
    """Whether the case asks for causal attention."""
    window = case.config.get("window_size")
    if case.kind == "bert":
        return False
    if case.te_spec:
        given = case.mask in ("causal", "left padding", "square") and case.mask_type != "no_mask"
        return given or "causal" in case.mask_type
    asked = case.mask == "causal" or (case.mask is None and "causal" in case.mask_type)
    return asked and not (window and window[1])


def _changes(case, parallel):
    """On a rank: for each of its microbatches, the logits before and after, and which are early."""

    def with_later_token_changed(batch):
        name = "input_ids" if "input_ids" in batch else "decoder_input_ids"
        ids = batch[name].clone()
        ids[:, ids.size(1) // 2] = (ids[:, ids.size(1) // 2] + 1) % case.vocabulary
        return batch | {name: ids}

    with set_up(case, parallel):
        trainer = Trainer(case, parallel)
        before = _logits(trainer, lambda index: make_batch(case, 0, index))
        after = _logits(trainer, lambda index: with_later_token_changed(make_batch(case, 0, index)))
    ranks = parallel_state.get_context_parallel_world_size()
    early = [own_positions([len(each) * ranks]).cpu() < len(each) * ranks // 2 for each in before]
    return list(zip(before, after, early, strict=True))


@torch.no_grad()
def _logits(trainer, batch_of):
    """Of the model's own head, which comes after those of multi-token prediction."""
    model, heads, results = unwrap_model(trainer.chunks[-1]), [], []
    if model.post_process:
        hooks = (
            model.output_layer.register_forward_hook(
                lambda _, __, output: heads.append(output[0].cpu().clone())
            ),
            model.register_forward_hook(lambda *_: results.append(heads[-1])),
        )
    trainer.run_schedule(batch_of, forward_only=True)
    for hook in hooks if model.post_process else ():
        hook.remove()
    return results


def assert_causal(case, parallel):
    parallel = replace(parallel, config={})  # Those options are for training.
    changes = [
        each for rank in run_on(parallel.world_size, _changes, case, parallel) for each in rank
    ]
    for before, after, early in changes:
        assert_close(after[early], before[early], 1e-5, "earlier logits")
    assert any(not torch.equal(before, after) for before, after, _ in changes)
