"""Long bf16 runs on real text: `python -m benchmarks.convergence`.

One model, which divides by 2 and not by 3, is trained on one, two and three ranks.
"""

from __future__ import annotations

import argparse
import os
from contextlib import closing, nullcontext
from pathlib import Path

import numpy
from matplotlib.figure import Figure

from mindspeed_tp import environment
from mindspeed_tp.cli.demo.job import Job
from mindspeed_tp.cli.text import positive, table
from mindspeed_tp.layout import ModelShape
from mindspeed_tp.local_ranks.pool import RankPool

SHAPE = ModelShape(hidden=64, heads=8, groups=4, head_size=8, ffn=176, gated=True, vocabulary=1000)
BASE = "TP 1, stock"
# For each: its ranks, and whether it has our layers.
RUNS = {
    BASE: (1, False),
    "TP 2, even, stock": (2, False),
    "TP 3, uneven": (3, True),
    "TP 1, our kernels": (1, True),
}
SMOOTHING = 20


def losses_by_seed(steps: int, seeds: int, ours: bool) -> list[list[float]]:
    import torch.distributed as dist
    from megatron.core import parallel_state

    from mindspeed_tp.cli.demo.training import train
    from mindspeed_tp_patches import stock_megatron

    ranks = dist.get_world_size()
    parallel_state.initialize_model_parallel(ranks)
    os.environ[environment.FORCE] = "1"
    # Without Apex, stock has no norm for sequence parallelism.
    with nullcontext() if ours else stock_megatron("stand_ins.norm"):
        jobs = (Job(SHAPE, 2, 64, steps, bf16=True, seed=seed) for seed in range(1, seeds + 1))
        return [train(job, f"TP {ranks}, seed {job.seed}") for job in jobs]


def plot(losses: dict[str, numpy.ndarray], file: Path) -> None:
    figure = Figure((11, 3.8), layout="constrained")
    curves, gaps = figure.subplots(1, 2)
    window = numpy.ones(min(SMOOTHING, losses[BASE].shape[1]))

    def draw(axes, values: numpy.ndarray, name: str) -> None:
        smooth = numpy.convolve(values.mean(0), window / len(window), "valid")
        steps = numpy.arange(len(smooth)) + len(window)
        axes.plot(steps, smooth, label=name, color=f"C{list(RUNS).index(name)}", linewidth=1.2)

    for name, values in losses.items():
        draw(curves, values, name)
        if name != BASE:
            draw(gaps, abs(values - losses[BASE]), name)
    for axes, title in ((curves, "Loss in bf16"), (gaps, "Distance from TP 1")):
        axes.set(
            title=title, xlabel=f"step (mean of {len(losses[BASE])} seeds and {len(window)} steps)"
        )
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False)
    figure.savefig(file, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.convergence", description=__doc__)
    parser.add_argument("--steps", type=positive, default=500)
    parser.add_argument("--seeds", type=positive, default=12)
    parser.add_argument("--out", type=Path, default=Path("build/bench"))
    flags, losses = parser.parse_args(), {}
    for name, (ranks, ours) in RUNS.items():
        with closing(RankPool(ranks)) as pool:
            losses[name] = numpy.array(pool.run(losses_by_seed, flags.steps, flags.seeds, ours)[0])
    rows = []
    for name, values in losses.items():
        gaps = abs(values - losses[BASE]).mean(1)
        spread = f"{gaps.mean():.4f} +- {gaps.std() / len(gaps) ** 0.5:.4f}"
        rows.append((name, f"{values[:, -SMOOTHING:].mean():.4f}", spread))
    print(table(("run", "final loss", "mean distance from TP 1 (standard error)"), rows))
    flags.out.mkdir(parents=True, exist_ok=True)
    plot(losses, flags.out / "convergence.png")


if __name__ == "__main__":
    main()
