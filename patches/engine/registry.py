"""Collects the `@patch` declarations, and finds and checks their targets."""

from __future__ import annotations

import functools
import importlib
import inspect
import pkgutil
import sys
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch

from mindspeed_tp.backends.redirection import Redirection
from mindspeed_tp.errors import PatchError
from mindspeed_tp_patches.engine.call import Call, Target
from mindspeed_tp_patches.engine.versions import ALL, Releases, megatron_version

Wrapper = TypeVar("Wrapper", bound=Callable[..., Any])

_ROOT = __name__.partition(".")[0]
#: The folders that hold patches.
KINDS = (
    "devices",
    "entry",
    "formats",
    "frameworks",
    "guards",
    "shards",
    "stand_ins",
    "training",
    "upstream_fixes",
)


@dataclass(frozen=True)
class Patch:
    #: The target, as `module:attribute`. Of several paths, the first that exists is used.
    paths: tuple[str, ...]
    reason: str
    #: Runs in the target's place. It gets the `Call`; then, for a method, the instance; then the
    #: arguments that it names. It gives a default to one that some versions lack.
    wrapper: Callable[..., Any]
    #: The versions that need it. It can go once none of them is supported.
    releases: Releases = ALL
    #: The backend that needs it, if only one does.
    device: str | None = None
    #: The optional model or layer that it is for, such as "MoE". Its target may be missing.
    part: str | None = None
    #: Whether a version of a framework that lacks the target needs no patch in its place.
    if_present: bool = False
    #: Whether it applies only with Transformer Engine.
    with_te: bool = False
    #: Returns whether it applies, if that depends on another optional library.
    only_if: Callable[[], bool] | None = None
    #: Whether it waits until the program imports the target's module, which is slow to import.
    on_import: bool = False
    #: Whether to patch the name only in the given module, and not in others that import it.
    only_here: bool = False
    #: For a fix of an upstream bug, the link to the faulty code or to the report.
    upstream: str | None = None

    @property
    def area(self) -> str:
        """The patch's module, such as `shards.mlp`."""
        return self.wrapper.__module__.removeprefix(f"{_ROOT}.")

    @property
    def kind(self) -> str:
        return self.area.partition(".")[0]

    @property
    def module(self) -> str:
        return self.paths[0].partition(":")[0]

    @property
    def package(self) -> str:
        """The package whose import triggers the patch, such as `megatron.core` or `verl`."""
        parts = self.module.replace("megatron.legacy", "megatron.training").split(".")
        return ".".join(parts[: 2 if parts[0] == "megatron" else 1])


_declared: list[Patch] = []
#: The optional patches that were skipped, each with the target or argument that is missing.
skipped: dict[Patch, str] = {}


def patch(*paths: str, reason: str, **scope: Any) -> Callable[[Wrapper], Wrapper]:
    """Declares the decorated function as a patch, without applying it. `Patch` has the options."""

    def declare(wrapper: Wrapper) -> Wrapper:
        _declared.append(Patch(paths, reason, wrapper, **scope))
        return wrapper

    return declare


def never_compiled(wrapper: Wrapper) -> Wrapper:
    """Hides a wrapper with collectives from torch.compile, which may trace differently by rank."""
    return cast(Wrapper, torch.compiler.disable(wrapper))


@functools.cache
def declared_patches() -> list[Patch]:
    """Imports every file in the folders of `KINDS`, and returns their patches."""
    try:
        for kind in KINDS:
            folder = importlib.import_module(f"{_ROOT}.{kind}")
            for file in pkgutil.iter_modules(folder.__path__, f"{folder.__name__}."):
                importlib.import_module(file.name)
    except ImportError as error:
        if not str(error.name).startswith("megatron"):
            raise
        raise _lacks([f"what it needs ({error})"]) from error
    return _declared


def resolve(patches: Iterable[Patch]) -> list[Redirection]:
    """Returns a redirection for each patch. Raises, listing them all, if targets are missing."""
    redirections, missing = [], []
    for declared in (each for each in patches if each.releases.hold()):
        target = locate(declared)
        lacking = _lacking_arguments(declared, target) if target else declared.paths[0]
        if target and not lacking:
            redirections.append(_redirection(declared, target))
        elif declared.part or declared.kind in ("guards", "frameworks"):
            skipped[declared] = lacking
        else:
            missing.append(lacking)
    if missing:
        raise _lacks(missing)
    counts = Counter(f"{each.owner.__name__}.{each.name}" for each in redirections)
    if twice := [name for name, count in counts.items() if count > 1]:
        raise PatchError(f"{', '.join(twice)} has more than one patch. Merge them.")
    return redirections


def is_patched(function: object) -> bool:
    return getattr(function, "__globals__", None) is globals()


def require(part: str) -> None:
    """Raises if a patch is missing that `part` needs for uneven shards."""
    if missing := [lacking for each, lacking in skipped.items() if each.part == part]:
        raise _lacks(missing, f"cannot split {part} unevenly")


def _lacks(names: list[str], outcome: str = "patched nothing") -> PatchError:
    return PatchError(
        f"mindspeed-tp {outcome}, because megatron-core {megatron_version()} lacks "
        f"{', '.join(names)}. Install another version from docs/backends.md, such as 0.16.1."
    )


def locate(declared: Patch) -> Target | None:
    for path in declared.paths:
        try:
            return Target(path)
        except AttributeError:
            continue
        except ModuleNotFoundError as error:
            if not path.startswith(str(error.name)):
                raise  # The target is there, but one of its own dependencies is not.
    return None


def _arguments_read(declared: Patch, target: Target) -> list[tuple[str, object]]:
    """Returns the name and default of each target argument that the wrapper asks for."""
    parameters = list(inspect.signature(declared.wrapper).parameters.values())
    return [(each.name, each.default) for each in parameters[2 if target.is_method else 1 :]]


def _lacking_arguments(declared: Patch, target: Target) -> str:
    read = _arguments_read(declared, target)
    needed = [name for name, default in read if default is inspect.Parameter.empty]
    lacking = [name for name in needed if name not in target.names]
    if not lacking or target.takes_any_keyword:
        return ""
    return f"the argument {', '.join(lacking)} of {declared.paths[0]}"


def _redirection(declared: Patch, target: Target) -> Redirection:
    wrapper, read = declared.wrapper, _arguments_read(declared, target)
    instances = 1 if target.is_method else 0
    places = [(target.positions.get(name, sys.maxsize), name, default) for name, default in read]

    @functools.wraps(target.original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        call, arguments = Call(target, args, kwargs), list(args[:instances])
        for position, name, default in places:  # Some patches run in every layer, so spare calls.
            arguments.append(
                args[position] if position < len(args) else call.argument(name, default)
            )
        return wrapper(call, *arguments)

    if declared.only_here:  # The patch manager rebinds only plain functions in other modules.
        return Redirection(target.owner, target.name, functools.partial(patched))
    replacement = staticmethod(patched) if target.is_static else patched
    return Redirection(target.owner, target.name, replacement)
