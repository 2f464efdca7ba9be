"""The loader's mask as document lengths, against the matrix that stock builds."""

import copy
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from megatron.core.datasets import gpt_dataset
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, default_collate

from mindspeed_tp.ops.attention.document_mask import DocumentMask
from mindspeed_tp_patches.policy.job import job

END = 0
TEXT = [5, END, END, 3, 4, END, 7]


def sample(tokens, as_lengths=True, reset=True):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(job, "fuses_attention", as_lengths)
        return gpt_dataset._get_ltor_masks_and_position_ids(
            torch.tensor(tokens), END, reset, reset, True, True
        )


def both(tokens=TEXT):
    return sample(tokens)[0], sample(tokens, as_lengths=False)[0]


@given(st.lists(st.integers(0, 2), min_size=1, max_size=12), st.booleans())
def test_a_sample_is_stocks(tokens, reset):
    ours, stock = sample(tokens, True, reset), sample(tokens, False, reset)
    assert DocumentMask.is_unread(ours[0]) and type(stock[0]) is torch.Tensor
    assert (ours[0].shape, ours[0].dtype) == (stock[0].shape, stock[0].dtype)
    assert all(map(torch.equal, ours, stock))


@pytest.mark.parametrize(
    "use",
    [
        lambda mask: ~mask,
        lambda mask: mask[0, 3:],
        lambda mask: mask.float(),
        lambda mask: torch.zeros(7, 7).masked_fill(mask[0], 1),
        lambda mask: torch.from_numpy(mask.numpy()),
        lambda mask: torch.tensor(mask.tolist()),
        lambda mask: default_collate([mask, ~mask]),
    ],
)
def test_a_program_reads_the_matrix(use):
    assert torch.equal(*map(use, both()))


@pytest.mark.parametrize(
    "carry",
    [torch.clone, torch.detach, copy.deepcopy, lambda mask: pickle.loads(pickle.dumps(mask))],
)
def test_a_copy_stays_short_and_keeps_an_edit(carry):
    ours, stock = both()
    assert DocumentMask.is_unread(carry(ours))
    for mask in (ours, stock):
        mask[0, 6, 0] = False
    assert not DocumentMask.is_unread(carry(ours))
    assert torch.equal(carry(ours), stock)


def test_an_edit_shows_in_an_alias_and_not_in_a_clone():
    ours, stock = both()
    alias, clone = ours.detach(), ours.clone()
    ours.fill_(False)
    assert not alias.any() and torch.equal(clone, stock)


def test_a_worker_sends_lengths():
    texts = TEXT, TEXT[::-1]
    masks = [sample(text)[0] for text in texts]
    (batch,) = DataLoader(masks, 2, num_workers=1, multiprocessing_context="fork")
    assert DocumentMask.is_unread(batch)
    assert torch.equal(batch, torch.stack([both(text)[1] for text in texts]))


class Allocations(TorchDispatchMode):
    entries = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.entries += sum(
            each.numel() for each in tree_leaves(result) if type(each) is torch.Tensor
        )
        return result


def test_host_memory_is_linear_in_the_length():
    def entries(length):
        tokens = [END if position % (length // 4) == 9 else 1 for position in range(length)]
        with Allocations() as seen:
            batch = default_collate([sample(tokens), sample(tokens)])
            assert DocumentMask.is_unread(batch[0].to("cpu", copy=True))
        return seen.entries

    assert 16384 < entries(16384) < 2.01 * entries(8192) < 100 * 16384
