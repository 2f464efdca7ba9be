"""The base class for tests that run on several ranks."""

import functools
import inspect

from tests_extend.harness import ranks


class DistributedTest:
    """Each `test_*` method runs on `world_size` ranks, with the device and default group set.

    `world_size` may be a list of sizes. Parameters and fixtures must be picklable.
    """

    world_size = 2
    timeout = ranks.TIMEOUT

    def __init_subclass__(cls, **kwargs):
        super().__init_subclass__(**kwargs)
        for name, method in list(vars(cls).items()):
            if name.startswith("test") and inspect.isfunction(method):
                setattr(cls, name, _on_ranks(method))


def _on_ranks(method):
    @functools.wraps(method)
    def test(self, *args, **kwargs):
        if ranks.inside_rank:
            return method(self, *args, **kwargs)
        sizes = [self.world_size] if isinstance(self.world_size, int) else self.world_size
        for size in sizes:
            ranks.run_on(
                size, _call, type(self), method.__name__, args, kwargs, timeout=self.timeout
            )

    return test


def _call(cls, name, args, kwargs):
    getattr(cls(), name)(*args, **kwargs)
