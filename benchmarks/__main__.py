import argparse
import json
import os
import platform
from importlib.metadata import version
from pathlib import Path

from benchmarks import report
from benchmarks.models import MODELS
from benchmarks.suites import SUITES, Settings
from mindspeed_tp.backends import current_backend
from mindspeed_tp.cli.text import positive


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description="Runs the benchmarks.")
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=list(SUITES))
    three = ["SmolLM2-135M", "SmolLM2-360M", "GPT-2-XL"]
    parser.add_argument("--models", nargs="+", choices=MODELS, default=three)
    parser.add_argument("--lengths", nargs="+", type=positive, default=[255, 1023])
    parser.add_argument("--tp", type=positive, default=2)
    parser.add_argument("--layers", type=positive, default=1)
    parser.add_argument("--rounds", type=positive, default=7)
    parser.add_argument("--out", type=Path, default=Path("build/bench"))
    flags = parser.parse_args()
    if flags.rounds < 2 or flags.tp < 2:
        parser.error("--rounds and --tp must be at least 2")

    settings = Settings(flags.tp, flags.layers, flags.rounds, flags.models, flags.lengths)
    device = current_backend().device
    machine = {"device": device, "platform": platform.machine(), "cores": os.cpu_count()}
    versions = {package: version(package) for package in ("torch", "megatron-core")}
    results: dict = {"machine": machine | versions, "settings": vars(settings)}
    flags.out.mkdir(parents=True, exist_ok=True)
    for suite in flags.suites:
        results[suite] = SUITES[suite](settings)
        print(report.as_markdown(suite, results[suite]), flush=True)
        (flags.out / "results.json").write_text(json.dumps(results, indent=1))
    if races := results.get("layers", []) + results.get("models", []):
        title = f"TP {flags.tp} on {device}: medians and quartiles"
        report.plot(races, title, flags.out / "steps.png")
    print(f"Written to {flags.out}")


if __name__ == "__main__":
    main()
