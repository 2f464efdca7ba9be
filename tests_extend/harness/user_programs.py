"""What users do to a model: wrappers, hooks, subclasses and patches, on any of its modules.

Each scales the module's output. That means the same on any shard, and shows if it is skipped.
"""

import re
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import wraps
from pkgutil import resolve_name

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    ActivationWrapper,
    checkpoint_wrapper,
)

WRAPPERS = ("wrapper", "checkpoint_wrapper")
KINDS = (*WRAPPERS, "hook", "global hook", "class patch", "subclass", "rebound forward")
#: What a wrapper adds to the names of the parameters inside it.
WRAPPED = "_checkpoint_wrapped_module."
_STOCK = ("megatron", "torch", "transformer_engine")


def scaled(output, module):
    if not getattr(module, "post_process", True):  # A pipeline has a model and a block per stage.
        return output
    if isinstance(output, tuple):
        return (scaled(output[0], module), *output[1:])
    return 1.25 * output if torch.is_tensor(output) and output.is_floating_point() else output


def scaling(forward):
    @wraps(forward)
    def run(*args, **kwargs):
        module = getattr(forward, "__self__", args[0] if args else None)
        return scaled(forward(*args, **kwargs), module)

    return run


class Wrapper(ActivationWrapper):
    """As real wrappers must, it passes on the attributes that Megatron reads."""

    def forward(self, *args, **kwargs):
        return scaled(self._checkpoint_wrapped_module(*args, **kwargs), self)


def _in_any_layer(name):
    return re.sub(r"\.\d+\b", ".*", name)


@dataclass(frozen=True)
class Program:
    kind: str
    #: A module's name with `*` for its numbers; or a number, for `aimed_at` to choose by.
    target: str | int
    #: The target's class in stock, as `module:name`.
    stock_class: str | None = None

    def aimed_at(self, model, suits):
        """With the name and the class of its target in a one-rank model."""
        modules = {
            _in_any_layer(name): module
            for name, module in model.named_modules()
            if not isinstance(module, torch.nn.ModuleList) and (name or self.kind not in WRAPPERS)
            if suits(name, self.kind in ("global hook", "class patch"))
        }
        name = self.target
        if isinstance(name, int):
            name = list(modules)[name % len(modules)]
        classes = type(modules[name]).__mro__
        stock = next(each for each in classes if each.__module__.startswith(_STOCK))
        return replace(self, target=name, stock_class=f"{stock.__module__}:{stock.__name__}")

    @contextmanager
    def in_this_process(self):
        stock = resolve_name(self.stock_class)
        with pytest.MonkeyPatch.context() as patch, ExitStack() as hooks:
            if self.kind == "class patch":
                patch.setattr(stock, "forward", scaling(stock.forward))
            if self.kind == "global hook":
                hook = torch.nn.modules.module.register_module_forward_hook(
                    lambda part, _, output: (
                        scaled(output, part) if isinstance(part, stock) else None
                    )
                )
                hooks.enter_context(hook)
            yield

    def apply_to(self, model):
        for name, module in list(model.named_modules()):
            if _in_any_layer(name) != self.target:
                continue
            if self.kind in WRAPPERS:
                wrap = Wrapper if self.kind == "wrapper" else checkpoint_wrapper
                model.set_submodule(name, wrap(module))
            elif self.kind == "hook":
                module.register_forward_hook(lambda part, _, output: scaled(output, part))
            elif self.kind == "subclass":
                base = type(module)
                module.__class__ = type("Own", (base,), {"forward": scaling(base.forward)})
            elif self.kind == "rebound forward":
                module.forward = scaling(module.forward)
