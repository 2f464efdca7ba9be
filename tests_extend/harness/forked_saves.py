"""Has a rank on the CPU fork, and not spawn, the process that holds its saves' results.

Before 0.17, Megatron spawns one for each rank, and that imports torch anew: several seconds each.
"""

import multiprocessing
from functools import cache

import wrapt

from mindspeed_tp.backends import current_backend

WRITER = "megatron.core.dist_checkpointing.strategies.filesystem_async"


def install():
    if current_backend().is_host:
        wrapt.register_post_import_hook(_replace_queue, WRITER)


def _replace_queue(writer):
    writer._get_write_results_queue = _queue


@cache
def _queue():
    return multiprocessing.get_context("fork").Manager().Queue()
