"""Moves optimizer state between a job with one of Megatron's optimizers and a job with two.

Experts get the second if they have expert parallelism or their own TP size. The tensors are stored
by name in either case. What differs is their keys' prefix, and where the settings lie.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from megatron.core.optimizer.optimizer import MegatronOptimizer

from mindspeed_tp.errors import UnsupportedError

MAIN = "fp32_from_fp16_params"


def use_stored_prefixes(entries: Iterable[Any], stored: Mapping[str, Any]) -> None:
    """Gives each entry of state that is stored by name the `chained_N.` that it was saved with."""
    from mindspeed_tp.checkpoint.flat_buffers import without_chain

    keys = [key for key in stored if "optimizer.state." in key]
    keys = [key.rpartition(".")[0] for key in keys] + keys  # A section adds a suffix to its key.
    by_plain_key = {without_chain(key): key for key in keys}
    for entry in entries:
        if "optimizer.state." in getattr(entry, "key", "") and entry.key not in stored:
            entry.key = by_plain_key.get(without_chain(entry.key), entry.key)


def settings_for_any_part(stored: list[dict[str, Any]]) -> dict[str, Any]:
    """Returns the settings of all stored optimizers as those of one, which any optimizer can load.

    Megatron picks each group's settings by a few of its values, one of which is whether it holds
    experts. So each group is also offered as the other kind.
    """
    inners = [each.get("optimizer", each) for each in stored]
    groups = [group for inner in inners for group in inner["param_groups"]]
    # An optimizer with no parameters on the rank that saved it may not have counted its steps.
    if steps := [group["step"] for group in groups if group.get("step") is not None]:
        groups = [group | {"step": max(steps)} for group in groups]
    others = [each | {"is_expert_parallel": not each.get("is_expert_parallel")} for each in groups]
    inner = inners[0] | {"param_groups": others + groups}
    return stored[0] | {"optimizer": inner} if "optimizer" in stored[0] else inner


def for_own_parts(parts: list[MegatronOptimizer], state: dict | list) -> dict | list:
    """Returns `state` in the form that a chain of `parts` loads.

    The state of several optimizers is a list, or a dict by index. A distributed checkpoint returns
    the tensors in the form that was asked for, beside the settings in the form that was saved.
    """
    by_key = state if isinstance(state, dict) else dict(enumerate(state))
    numbered = [by_key[key] for key in sorted(key for key in by_key if isinstance(key, int))]
    single = [{key: each for key, each in by_key.items() if not isinstance(key, int)}]
    own, stored = (numbered, single) if len(parts) > 1 else (single, numbered)
    if not any(stored):
        return state
    if not any(own):
        raise UnsupportedError(
            f"This job has {len(parts)} of Megatron's optimizers, and the per-rank state is of "
            "another number. Experts get their own if they have expert parallelism or their own TP "
            "size. Resume with such sizes as were saved, and save as torch_dist; or load the "
            "weights alone (--no-load-optim)."
        )
    tensors = [by_key.get(n, {}) for n in range(len(parts))] if len(parts) > 1 else own
    # State that was resharded has its settings already, and only the format's name lies beside it.
    if all("param_groups" in each.get("optimizer", each) for each in stored):
        settings = settings_for_any_part(stored)
        tensors = [_with_settings(*each, settings) for each in zip(parts, tensors, strict=True)]
    return tensors if len(parts) > 1 else tensors[0]


def _with_settings(part: MegatronOptimizer, tensors: dict, settings: dict) -> dict:
    inner, own = (each.get("optimizer", each) for each in (settings, tensors))
    groups = [dict(group) for group in inner["param_groups"]]
    if "param_state_sharding_type" in settings:  # the distributed optimizer
        return settings | {"param_state": {}} | tensors | {"optimizer": {"param_groups": groups}}
    # Megatron takes the parameters' numbers from the first groups, whatever their settings.
    numbers = iter([group["params"] for group in own["param_groups"]])
    for group in groups:
        group["params"] = next(numbers, [])
    inner = own | {"param_groups": groups, "state": inner.get("state", {}) | own.get("state", {})}
    if "optimizer" not in settings:  # In float32 there are no master weights.
        return inner
    loaded = filter(None, tensors.get(MAIN, ()))  # A group with no parameters is not returned.
    masters: list = [next(loaded) if group else [] for group in part.float16_groups]
    return settings | {"optimizer": inner, MAIN: masters}
