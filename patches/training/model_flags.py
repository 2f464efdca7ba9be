"""Adds the flags that imported models need, if neither Megatron nor the script defines them."""

from __future__ import annotations

import sys
from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, Namespace
from dataclasses import replace
from typing import Any

from megatron.core.extensions import transformer_engine as te

from mindspeed_tp import environment
from mindspeed_tp.backends.libraries import has_te
from mindspeed_tp.extras import Extras, name_in_args
from mindspeed_tp.hf.options import OPTIONS, Role, as_text, flag_of, names_in_args
from mindspeed_tp_patches.policy.job import job


def _positive(text: str) -> float:
    if not 0 < float(text) <= sys.float_info.max:
        raise ArgumentTypeError(f"it must be a number above 0, not {text}")
    return float(text)


def _extra(name: str, meaning: str, **options: Any) -> dict[str, Any]:
    options = options or {"type": _positive, "metavar": "X"}
    return {f"--{name.replace('_', '-')}": {"dest": name_in_args(name), "help": meaning, **options}}


_FLAGS: dict[str, dict[str, Any]] = {
    **_extra("output_norms", "Normalise attention's and the MLP's outputs.", action="store_true"),
    **_extra(
        "partial_yarn", "YaRN obeys --rotary-percent and --rotary-interleaved.", action="store_true"
    ),
    **_extra(
        "no_query_norm", "MLA with no --q-lora-rank normalises only K and V.", action="store_true"
    ),
    **_extra("local_rotary_base", "RoPE's base in layers with a window, where it is not scaled."),
    **_extra("final_logit_softcapping", "Turn each logit into X * tanh(logit / X)."),
    **_extra("latent_norm_epsilon", "For the norms of MLA's latents."),
    # Megatron's config has these three, but it has no flags for them.
    "--softmax-scale": {"type": _positive, "help": "The factor of attention's logits."},
    "--mla-beta-fast": {"type": _positive, "dest": "beta_fast", "help": "YaRN's, for MLA."},
    "--mla-beta-slow": {"type": _positive, "dest": "beta_slow", "help": "YaRN's, for MLA."},
    # Newer releases of Megatron have all the flags below.
    **_extra("attn_logit_softcapping", "Turn each of attention's logits into X * tanh(logit / X)."),
    "--original-max-position-embeddings": {"type": int, "help": "YaRN's, for MLA."},
    "--yarn-original-max-position-embeddings": {"type": int},
    "--yarn-beta-fast": {"type": _positive},
    "--yarn-beta-slow": {"type": _positive},
    "--no-yarn-correction-range-round-to-int": {
        "action": "store_false",
        "dest": "yarn_correction_range_round_to_int",
    },
}


def add_missing(parser: ArgumentParser) -> None:
    known, group = dict(parser._option_string_actions), parser.add_argument_group("imported models")
    for flag, options in _FLAGS.items():
        # Without MLA, this flag is MindSpeed's, for Llama 3's RoPE.
        is_free = (
            flag != "--original-max-position-embeddings" or "--multi-latent-attention" in sys.argv
        )
        if flag not in known and is_free:
            group.add_argument(flag, default=SUPPRESS, **options)
    positions = known["--position-embedding-type"]
    if positions.choices and "yarn" not in positions.choices:
        positions.choices = [*positions.choices, "yarn"]


def restore(args: Namespace, saved: Namespace) -> None:
    """Restores our flags from a checkpoint, and warns of Megatron's that were not restored."""
    ours = {each.get("dest", flag[2:].replace("-", "_")) for flag, each in _FLAGS.items()}
    for name in ours | set(map(name_in_args, vars(Extras()))):
        if hasattr(saved, name) and not getattr(args, name, None):
            setattr(args, name, getattr(saved, name))
    lost = [
        f"--{flag_of(name)} ({as_text(value)})"
        for name, option in OPTIONS.items()
        if option.role is Role.MATHS and (value := _value(saved, name)) != _value(args, name)
    ]
    if lost:
        environment.warn_once_per_job(
            f"mindspeed-tp WARNING: the checkpoint was trained with {', '.join(lost)}, which "
            "--use-checkpoint-args does not restore. Give that too, unless you mean to change it."
        )


def _value(args: Namespace, option: str) -> Any:
    values = (getattr(args, name, None) for name in names_in_args(option))
    return next((value for value in values if value is not None), OPTIONS[option].default)


def copy_to_job(args: Namespace) -> None:
    job.extras = Extras.from_flags(args)
    # Megatron would stop at its own cap, since TE's attention has none.
    te_lacks_cap = has_te() and not getattr(te, "_te_dpa_supports_softcap", True)
    if te_lacks_cap and args.transformer_impl != "local":
        job.extras = replace(job.extras, attn_logit_softcapping=args.attn_logit_softcapping)
    job.interpolation_factor = args.rotary_seq_len_interpolation_factor
    job.yarn = {name: _value(args, name) for name in OPTIONS if OPTIONS[name].needs == "yarn"}
