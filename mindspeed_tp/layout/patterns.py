"""A hybrid model's pattern, such as `M-M*E`, which has one symbol for each layer."""

from __future__ import annotations

from mindspeed_tp.layout import axes

ATTENTION, MAMBA, GATED_DELTA_NET, MLP, EXPERTS, MTP = "*", "M", "G", "-", "E", "/"
#: A layer of a dense GPT is two layers of a hybrid.
DENSE_LAYER = ATTENTION + MLP
#: The symbol of each kind of mixer, by its axis.
OF_MIXERS = {axes.MAMBA_HEADS: MAMBA, axes.GDN_HEADS: GATED_DELTA_NET}
_AXES = {
    MAMBA: axes.MAMBA_HEADS,
    GATED_DELTA_NET: axes.GDN_HEADS,
    ATTENTION: axes.HEADS,
    MLP: axes.FFN,
    EXPERTS: axes.EXPERTS,
}
#: The names of a pattern among the flags and the arguments. The second is the older one.
FIELDS = ("hybrid_layer_pattern", "hybrid_override_pattern")
#: Stands for the pattern of a model that is given only ratios, or of which only a config is known.
UNKNOWN = "M*-E"


def of_settings(settings: object) -> str:
    """Returns the pattern of flags or of a config, which is empty unless the model is a hybrid."""
    given = next(filter(None, (getattr(settings, name, None) for name in FIELDS)), "")
    return given or (UNKNOWN if getattr(settings, "is_hybrid_model", False) else "")


def layers_in(pattern: str) -> str:
    """Returns the symbol of each layer, without the stages' marks and multi-token prediction."""
    return pattern.partition(MTP)[0].replace("|", "")


def unused_by(pattern: str) -> frozenset[str]:
    return frozenset(axis for symbol, axis in _AXES.items() if pattern and symbol not in pattern)


def other_symbols(pattern: str) -> str:
    """Returns the symbols of the layers that have no unaligned form."""
    return "".join(sorted(set(pattern) - {*_AXES, MTP, "|"}))
