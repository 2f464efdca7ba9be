"""Set-up that tests share."""

import random
from unittest import mock

import numpy
import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel

_arrangement = None
_kept_groups = {}


def initialize_model_parallel(tp=1, pp=1, **options):
    """Destroys the existing model-parallel groups, and makes new ones."""
    global _arrangement
    _arrangement = None
    _kept_groups.clear()
    forget_groups()
    sizes = {"tensor_model_parallel_size": tp, "pipeline_model_parallel_size": pp}
    parallel_state.initialize_model_parallel(**sizes | options)


def forget_groups():
    dist.barrier()
    with mock.patch.object(dist, "destroy_process_group", lambda group: None):
        parallel_state.destroy_model_parallel()
    # Megatron only forgets most of its groups, whose sockets and threads would pile up.
    for group in list(dist.distributed_c10d._world.pg_map):
        if group is not dist.group.WORLD and group not in _kept_groups.values():
            dist.destroy_process_group(group)


def use_parallel(tp=None, pp=1, seed=1234, **options):
    """As `initialize_model_parallel` and `set_random_seed`, but with real groups that it has kept.

    Megatron asks for some forty. Each of gloo's takes time to connect, and a thread that polls.
    """
    global _arrangement
    wanted, new_group = (tp or dist.get_world_size(), pp, options), dist.new_group

    def kept_group(ranks, backend=None, group_desc=None, **more):
        # Only the TP group is kept apart from others of the same ranks.
        key = tuple(ranks), backend, group_desc == "TENSOR_MODEL_PARALLEL_GROUP"
        if key not in _kept_groups:
            _kept_groups[key] = new_group(ranks, backend=backend, **more)
        return _kept_groups[key]

    if wanted != _arrangement or not parallel_state.is_initialized():
        forget_groups()
        sizes = {"tensor_model_parallel_size": wanted[0], "pipeline_model_parallel_size": pp}
        with mock.patch.object(dist, "new_group", kept_group):
            parallel_state.initialize_model_parallel(**sizes | options)
        _arrangement = wanted
    set_random_seed(seed)
    return parallel_state.get_tensor_model_parallel_group()


def set_random_seed(seed):
    """Seeds all ranks alike, and Megatron's per-rank device streams."""
    random.seed(seed)
    numpy.random.seed(seed)
    torch.manual_seed(seed)
    tensor_parallel.model_parallel_cuda_manual_seed(seed)


def assert_close(actual, expected, tolerance=2e-5, name="tensor", least_scale=0.0):
    """Within `tolerance` of the expected tensor's largest entry."""
    assert actual.shape == expected.shape, f"{name}: {actual.shape} is not {expected.shape}"
    if expected.numel():
        actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
        error, scale = (actual - expected).abs().max().item(), expected.abs().max().item()
        scale = max(scale, least_scale)
        assert error <= tolerance * scale, f"{name}: off by {error:.3g} on a scale of {scale:.3g}"
