"""Counts the collectives that really reach torch's dispatcher."""

from collections import Counter

from torch.utils._python_dispatch import TorchDispatchMode

_KINDS = {"allreduce": "all_reduce", "allgather": "gather", "alltoall": "all_to_all"}


class CollectiveCounter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "c10d":
            name = function._opname.strip("_").removesuffix("_base")
            self.counts[_KINDS.get(name, name)] += 1
        return function(*args, **kwargs or {})

    def take(self):
        counts, self.counts = dict(self.counts), Counter()
        return counts
