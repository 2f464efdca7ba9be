"""The results as Markdown tables and as a picture."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import mean
from typing import Any

from matplotlib.figure import Figure

from benchmarks.contenders import CROWDED, NOT_SHARING, ONE_RANK, OURS

MIB = 2**20


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = (header, ["---"] * len(header), *rows)
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def _spread(summary: dict[str, float], scale: float = 1, digits: int = 2) -> str:
    median, low, high = (f"{scale * summary[key]:.{digits}f}" for key in ("median", "q1", "q3"))
    return f"{median} ({low}-{high})"


def _race(contenders: dict[str, Any]) -> str:
    rows = (
        (
            name,
            _spread(result["seconds"], 1000, 0),
            _spread(result["relative_time"], digits=3),
            ", ".join(f"{peak / MIB:.0f}" for peak in result.get("peak_bytes", ())),
        )
        for name, result in contenders.items()
    )
    return _table(("Contender", "Step, ms", "Relative time", "Peak MiB per rank"), rows)


def _races(races: list[Any]) -> str:
    title = "{model}: {layers} layers, sequence {length}, vocabulary {vocabulary}"
    return "\n\n".join(f"{title.format(**race)}\n\n{_race(race['contenders'])}" for race in races)


def _memory(results: dict[Any, int]) -> str:
    rows = ((n, f"{size / MIB:.1f}", f"{size / int(n) / 1024:.1f}") for n, size in results.items())
    return _table(("Sequence", "Activations, MiB", "KiB per token"), rows)


def _parts(results: dict[str, Any]) -> str:
    rows = (
        (part, name, _spread(t, 1000)) for part, each in results.items() for name, t in each.items()
    )
    return _table(("Part", "Contender", "ms"), rows)


def _summaries(results: dict[str, Any]) -> str:
    rows = ((case, name, _spread(t)) for case, each in results.items() for name, t in each.items())
    return _table(("Case", "Figure", "Median (quartiles)"), rows)


def _planned_memory(results: dict[str, dict[str, int]]) -> str:
    rows = (
        (name, f"{each['measured'] / MIB:.1f}", f"{each['predicted'] / each['measured']:.3f}")
        for name, each in results.items()
    )
    return _table(("Job", "Peak, MiB", "Predicted / measured"), rows)


def _failures(results: dict[int, dict[str, float]]) -> str:
    rows = ((size, *(f"{share:.1%}" for share in each.values())) for size, each in results.items())
    return _table(("Devices", *next(iter(results.values()))), rows)


def _profile(results: dict[str, list[dict[str, float]]]) -> str:
    ranks = {f"{name}, rank {r}": each for name in results for r, each in enumerate(results[name])}
    kinds = sorted({kind for each in ranks.values() for kind in each})

    def cell(seconds: dict[str, float], kind: str) -> str:
        own = seconds.get(kind, 0)
        return f"{1000 * own:.1f} ms, {own / sum(seconds.values()):.1%}"

    return _table(("Work", *ranks), ((k, *(cell(s, k) for s in ranks.values())) for k in kinds))


def _bf16(results: dict[str, Any]) -> str:
    rows = (
        (
            name,
            f"{each['error']:.3%}",
            "{ratio:.3f} ± {standard_error:.3f}".format(**each),
            "{worst_ratio:.3f} ({worst_part})".format(**each),
        )
        for name, each in results.items()
    )
    return _table(("Cut", "Gradient's error", "Over the even cut's", "Worst parameter"), rows)


def _counts(pairs: list[Any]) -> str:
    columns = {
        "Counted": "device_use",
        "Without sharing": "predicted_use_without_sharing",
        "Padded": "predicted_padded_use",
        "Largest TP that divides": "largest_dividing_use",
    }
    groups = defaultdict(list)
    for pair in pairs:
        groups[pair["model"], pair["length"]].append(pair)
    for pair in pairs:
        groups["All", pair["length"]].append(pair)
    rows = (
        (*names, len(group), *(f"{mean(p[key] for p in group):.1%}" for key in columns.values()))
        for names, group in groups.items()
    )
    errors = ", ".join(
        f"{key} {max(pair['prediction_errors'][key] for pair in pairs):.2%}"
        for key in pairs[0]["prediction_errors"]
    )
    table = _table(("Model", "Sequence", "Pairs", *columns), rows)
    return f"Device use: counts, not timings.\n\n{table}\n\nLargest prediction errors: {errors}"


def _conversion(results: list[dict[str, Any]]) -> str:
    rows = (
        (
            each["command"],
            each["experts"],
            f"{each['bytes'] / 1e9:.2f}",
            f"{each['seconds']:.1f}",
            f"{each['peak_bytes'] / 1e9:.2f}",
        )
        for each in results
    )
    return _table(("Command", "Experts", "Model, GB", "Seconds beyond start-up", "Peak, GB"), rows)


def _host(results: dict[str, Any]) -> str:
    def row(name: str, stock: dict[str, float], ours: dict[str, float]) -> tuple[str, ...]:
        calls = f"{ours['calls']:.0f}, {stock['calls']:.0f} ({ours['calls'] / stock['calls']:.2f}x)"
        kinds = "launches", "other launches"
        return name, calls, *(f"{ours[kind]:.0f}, {stock[kind]:.0f}" for kind in kinds)

    header = (
        "Input",
        "A layer's Python calls",
        "Its kernels and collectives",
        "Those outside layers",
    )
    table = _table(header, (row(name, **each) for name, each in results.items()))
    return f"Qwen2.5-7B's heads at TP 8 beside TE: our busiest rank, padded stock.\n\n{table}"


def _rank(results: list[dict[str, Any]]) -> str:
    slower = max(each["seconds"] for each in results if each["name"].startswith(OURS))
    rows = (
        (
            each["name"],
            f"{1000 * each['seconds']:.1f}",
            f"{each['seconds'] / slower:.2f}",
            f"{1000 * each['host_seconds']:.1f}",
            each["syncs"],
            f"{each['peak_bytes'] / MIB:.0f}",
        )
        for each in results
    )
    header = "Contender", "Step, ms", "Over our slower rank", "Host, ms", "Syncs", "Peak MiB"
    title = "Forward and backward: {layers} layers, sequence {length}".format(**results[0])
    return f"{title}, {'with' if results[0]['te'] else 'without'} TE\n\n{_table(header, rows)}"


def as_markdown(suite: str, results: Any) -> str:
    writers: dict[str, Any] = {
        "host": _host,
        "rank": _rank,
        "profile": _profile,
        "bf16": _bf16,
        "dividing": _race,
        "memory": _memory,
        "parts": _parts,
        "counts": _counts,
        "conversion": _conversion,
        "weights": _summaries,
        "restart": _summaries,
        "planned-memory": _planned_memory,
        "failures": _failures,
    }
    return f"## {suite}\n\n{writers.get(suite, _races)(results)}\n"


def plot(races: list[Any], title: str, file: Path) -> None:
    figure = Figure((12, 4.6), layout="constrained")
    axes = figure.subplots()
    names = [
        name for name in races[0]["contenders"] if name not in (ONE_RANK, CROWDED, NOT_SHARING)
    ]
    width = 0.86 / len(names)
    for index, name in enumerate(names):
        times = [race["contenders"][name]["relative_time"] for race in races]
        bars = axes.bar(
            [place + width * (index - len(names) / 2 + 0.5) for place in range(len(races))],
            [each["median"] for each in times],
            width,
            yerr=[[abs(each[edge] - each["median"]) for each in times] for edge in ("q1", "q3")],
            label=name,
            color={OURS: "#08306b", "limit": "#cccccc"}.get(name),
            error_kw={"linewidth": 0.7},
        )
        axes.bar_label(bars, fmt="%.2f", fontsize=7, rotation=90, padding=2)
    axes.axhline(1, color="#08306b", linewidth=0.6)
    axes.set_xticks(range(len(races)), [f"{r['model']}\nsequence {r['length']}" for r in races])
    axes.set(title=title, ylabel="step time / mindspeed-tp's (lower is faster)")
    axes.margins(y=0.12)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(file, dpi=110)
