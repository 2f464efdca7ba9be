"""The oracle for the router's functions whose result depends on which tokens share a rank."""

from contextlib import contextmanager
from unittest.mock import patch

import torch
from megatron.core.transformer.moe import router, token_dispatcher

from mindspeed_tp.layout import Split


@contextmanager
def routing_apart(case):
    """On one rank, runs stock's functions on the rows of each of `case.routed_on` ranks."""

    def apart(owner, name, tensors):
        function = getattr(owner, name)

        def on_each_ranks_rows(*args, **options):
            split = Split.of_sequence(len(args[0]) // case.batch, case.routed_on).scaled(case.batch)
            by_rank = zip(*(each.split(split.sizes) for each in args[:tensors]), strict=True)
            found = [function(*own, *args[tensors:], **options) for own in by_rank if len(own[0])]
            if tensors == 1:
                return torch.cat(found)
            return tuple(map(torch.cat, zip(*found, strict=True)))

        return patch.object(owner, name, on_each_ranks_rows)

    dispatcher = token_dispatcher.MoEAlltoAllTokenDispatcher
    build = dispatcher.__init__

    def counting_its_tokens(self, *args, **options):
        build(self, *args, **options)
        self.drop_and_pad = False  # The ranks' capacities do not add up to one rank's.

    with (
        apart(router, "apply_router_token_dropping", 2),
        apart(router, "sinkhorn", 1),
        apart(token_dispatcher, "pad_routing_map", 1),
        patch.object(dispatcher, "__init__", counting_its_tokens),
    ):
        yield
