"""Patches as declarations, and how they find their targets."""

from __future__ import annotations

import functools
import importlib
import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

from packaging.version import Version

from mindspeed_tp.backends.redirection import Redirection
from mindspeed_tp.errors import PatchError

Original = Callable[..., Any]
Wrapper = TypeVar("Wrapper", bound=Callable[..., Any])


@dataclass(frozen=True)
class Patch:
    #: Where the target lives, as `module:attribute`. The first that exists is taken.
    paths: tuple[str, ...]
    reason: str
    #: Called in the target's place, with the target as its first argument.
    wrapper: Callable[..., Any]
    #: The backend that needs this patch; None for the patches that bring uneven shards.
    device: str | None = None
    since: str | None = None
    before: str | None = None
    #: Patches a function for the module that imported it, and not for the others that did.
    only_here: bool = False

    @property
    def package(self) -> str:
        """`megatron.core` or `megatron.training`, which are patched as each is imported."""
        in_core = self.paths[0].startswith("megatron.core")
        return "megatron.core" if in_core else "megatron.training"

    def fits(self, version: Version) -> bool:
        release = Version(version.base_version)
        return (self.since is None or release >= Version(self.since)) and (
            self.before is None or release < Version(self.before)
        )


PATCHES: list[Patch] = []


def patch(*paths: str, reason: str, **scope: Any) -> Callable[[Wrapper], Wrapper]:
    """Declares the decorated function a wrapper of a Megatron function. It applies nothing."""

    def declare(wrapper: Wrapper) -> Wrapper:
        PATCHES.append(Patch(paths, reason, wrapper, **scope))
        return wrapper

    return declare


_signature = functools.cache(inspect.signature)


def bind(original: Original, *args: Any, **kwargs: Any) -> inspect.BoundArguments:
    """A call's arguments by name, defaults included: positions move between Megatron versions."""
    call = _signature(original).bind(*args, **kwargs)
    call.apply_defaults()
    return call


def resolve(patches: Iterable[Patch], version: Version) -> list[Redirection]:
    """What to set for each patch. Raises, naming them all, if any target is missing."""
    found = [(each, _locate(each)) for each in patches if each.fits(version)]
    if missing := [each.paths[0] for each, place in found if place is None]:
        raise missing_targets(missing, version)
    return [_redirection(each, *place) for each, place in found if place]


def missing_targets(names: list[str], version: Version) -> PatchError:
    return PatchError(
        f"mindspeed-tp patched nothing, because megatron-core {version} lacks "
        f"{', '.join(names)}. Install one of the tested versions listed in mindspeed-tp's README."
    )


def _locate(declared: Patch) -> tuple[Any, str] | None:
    for path in declared.paths:
        module, _, attribute = path.partition(":")
        *classes, name = attribute.split(".")
        try:
            owner = functools.reduce(getattr, classes, importlib.import_module(module))
            getattr(owner, name)
        except AttributeError:
            continue
        except ModuleNotFoundError as error:
            if not module.startswith(str(error.name)):
                raise  # The target is there, but one of its own dependencies is not.
            continue
        return owner, name
    return None


def _redirection(declared: Patch, owner: Any, name: str) -> Redirection:
    wrapper, original = declared.wrapper, getattr(owner, name)
    if declared.only_here:  # The ledger follows only plain functions into other modules.
        return Redirection(owner, name, functools.partial(wrapper, original))

    @functools.wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    static = isinstance(inspect.getattr_static(owner, name, None), staticmethod)
    return Redirection(owner, name, staticmethod(patched) if static else patched)
