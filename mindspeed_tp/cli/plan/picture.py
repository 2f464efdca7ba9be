"""Draws the report of `mindspeed-tp plan`."""

from __future__ import annotations

from typing import Any

from mindspeed_tp.hf.hub import optional_import

_COLOURS = {"attention": "#08519c", "mlp": "#4292c6", "experts": "#74c476", "output": "#9ecae1"}


def draw(report: dict[str, Any], file: str) -> None:
    figure = optional_import("matplotlib.figure", "plot").Figure((12, 4.2), layout="constrained")
    work, use = figure.subplots(1, 2)
    _draw_work(work, report["plans"][-1])
    _draw_use(use, report["plans"])
    figure.suptitle(
        "{heads} heads in {groups} KV groups, hidden {hidden}, FFN {ffn}".format(**report["model"])
        + f": predicted from FLOPs at sequence {report['sequence_length']}"
    )
    for axes in (work, use):
        axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.22), ncols=3, frameon=False)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(file, dpi=120)


def _draw_work(axes: Any, entry: dict[str, Any]) -> None:
    ranks = entry["ranks"]
    names = [f"{r}\n({held['heads'][1] - held['heads'][0]})" for r, held in enumerate(ranks)]
    below = [0.0] * len(ranks)
    for block in ranks[0]["work"]:
        shares = [100 * held["work"][block] for held in ranks]
        axes.bar(names, shares, bottom=below, label=block, color=_COLOURS[block])
        below = [low + share for low, share in zip(below, shares, strict=True)]
    axes.set(title=f"Each rank's work at TP {entry['tp']}", ylabel="% of the step")
    axes.set_xlabel("rank (heads)")


def _draw_use(axes: Any, plans: list[dict[str, Any]]) -> None:
    series = {
        "mindspeed-tp": ("#08519c", plans),
        "padded": ("#fd8d3c", [entry["padded"] for entry in plans]),
        "largest TP that divides": ("#969696", [entry["largest_dividing"] for entry in plans]),
    }
    sizes = [entry["tp"] for entry in plans]
    for index, (label, (colour, entries)) in enumerate(series.items()):
        places = [size + 0.28 * (index - 1) for size in sizes]
        heights = [100 * entry["device_use"] for entry in entries]
        bars = axes.bar(places, heights, 0.28, label=label, color=colour)
        axes.bar_label(bars, fmt="%.0f", fontsize=6)
    axes.set(title="Device use", xlabel="TP size", ylabel="%", xticks=sizes, ylim=(0, 108))
