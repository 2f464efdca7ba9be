"""Set-up that tests share."""

import random

import numpy
import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel

_arrangement = None


def initialize_model_parallel(tp=1, pp=1, **options):
    """Destroys the existing model-parallel groups, and makes new ones."""
    global _arrangement
    _arrangement = None
    dist.barrier()
    parallel_state.destroy_model_parallel()
    # Megatron only forgets most of its groups, whose sockets and threads would pile up.
    for group in list(dist.distributed_c10d._world.pg_map):
        if group is not dist.group.WORLD:
            dist.destroy_process_group(group)
    sizes = {"tensor_model_parallel_size": tp, "pipeline_model_parallel_size": pp}
    parallel_state.initialize_model_parallel(**sizes | options)


def use_parallel(tp=None, pp=1, seed=1234, **options):
    """As `initialize_model_parallel` and `set_random_seed`, but keeps groups that already fit."""
    global _arrangement
    wanted = (tp or dist.get_world_size(), pp, options)
    if wanted != _arrangement or not parallel_state.is_initialized():
        initialize_model_parallel(*wanted[:2], **options)
        _arrangement = wanted
    set_random_seed(seed)
    return parallel_state.get_tensor_model_parallel_group()


def set_random_seed(seed):
    """Seeds all ranks alike, and Megatron's per-rank device streams."""
    random.seed(seed)
    numpy.random.seed(seed)
    torch.manual_seed(seed)
    tensor_parallel.model_parallel_cuda_manual_seed(seed)


def assert_close(actual, expected, tolerance=2e-5, name="tensor"):
    """Within `tolerance` of the expected tensor's largest entry."""
    assert actual.shape == expected.shape, f"{name}: {actual.shape} is not {expected.shape}"
    if expected.numel():
        actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
        error, scale = (actual - expected).abs().max().item(), expected.abs().max().item()
        assert error <= tolerance * scale, f"{name}: off by {error:.3g} on a scale of {scale:.3g}"
