"""Reads a `megatron.training` job's flags, and rewrites them for a restart."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from mindspeed_tp.cli.plan import inputs
from mindspeed_tp.cli.plan.layouts.job import Parallel
from mindspeed_tp.errors import UnsupportedError

TRACKER = "latest_checkpointed_iteration.txt"

#: These would start the run anew, leave state behind, or bring back the saved parallel sizes.
_NOT_ON_RESUMING = (
    "--finetune",
    "--no-load-optim",
    "--no-load-rng",
    "--load-main-params-from-ckpt",
    "--moe-use-upcycling",
    "--enable-hf2mg-convert",
    "--use-mp-args-from-checkpoint-args",
)
_NOT_ON_RESUMING_WITH_VALUE = ("--load", "--ckpt-step", "--override-ckpt-iteration")
#: With these, the order of the data or the optimizer's shards depend on the DP size.
_NEED_THE_DP_SIZE = (
    "--rampup-batch-size",
    "--step-batch-size-schedule",
    "--decrease-batch-size-if-needed",
    "--eval-global-batch-size",
    "--eval-micro-batch-size",
    "--data-parallel-random-init",
    "--num-distributed-optimizer-instances",
)
#: With these, a loss depends on which tokens share a rank, or on that rank's random numbers.
_DEPEND_ON_THE_LAYOUT = (
    "--moe-expert-capacity-factor",
    "--moe-input-jitter-eps",
    "--moe-router-force-load-balancing",
    "--fp8-format",
    "--fp4-format",
)


class Tracker(NamedTuple):
    text: str
    written: int


def last_iteration(trackers: Sequence[Tracker]) -> int | None:
    """Returns None if one is empty, as it is while Megatron writes it."""
    texts = [each.text for each in trackers if each.text != "release"]
    return max(map(int, texts)) if texts and all(map(str.isdecimal, texts)) else None


class CommandLine:
    """The words that torchrun gives each rank: the script, and its flags."""

    def __init__(self, words: Sequence[str]) -> None:
        self.words = list(words)
        try:
            self.flags, _ = _parser().parse_known_args(self.words)
        except argparse.ArgumentError as error:
            raise ValueError(f"--elastic cannot read the job's flags: {error}") from error
        self.flags.model = None
        if not self.flags.group_query_attention:
            self.flags.num_query_groups = None

    def has(self, flag: str) -> bool:
        return any(word.partition("=")[0] == flag for word in self.words)

    def require_resumable_saves(self) -> None:
        flags, problem = self.flags, None
        if not (flags.save and flags.save_interval):
            problem = (
                "has no --save and --save-interval among the flags that torchrun is given. Add "
                "both, with a folder that all nodes share"
            )
        elif self.has("--no-save-optim"):
            problem = "does not save its optimizer. Leave out --no-save-optim"
        elif flags.ckpt_format != "torch_dist":
            problem = f"saves per rank, with --ckpt-format {flags.ckpt_format}. Use torch_dist"
        elif flags.non_persistent_ckpt_type not in (None, "global"):
            problem = "saves on each node's own disk. Use --non-persistent-ckpt-type global"
        elif self.has("--use-precision-aware-optimizer") and flags.bf16:
            problem = (
                "stores only the low bits of its master weights, which cannot be resharded. Leave "
                "out --use-precision-aware-optimizer"
            )
        if problem:
            raise UnsupportedError(f"--elastic resumes from checkpoints, but this job {problem}.")

    def layout_dependent_options(self) -> list[str]:
        """Returns the options under which another layout gives other losses."""
        flags = self.flags
        rates = {"hidden": flags.hidden_dropout, "attention": flags.attention_dropout}
        found = [
            f"--{kind}-dropout {0.1 if rate is None else rate}"  # Megatron's default
            for kind, rate in rates.items()
            if rate != 0
        ]
        found += filter(self.has, _DEPEND_ON_THE_LAYOUT)
        kinds = flags.moe_router_load_balancing_type
        return found + [
            f"{kind} routing" for kind in ("sinkhorn", "global_aux_loss") if kind in kinds
        ]

    @property
    def needs_its_dp_size(self) -> bool:
        return self.flags.dataloader_type != "single" or any(map(self.has, _NEED_THE_DP_SIZE))

    @property
    def needs_its_stages(self) -> bool:
        """Whether some flag other than the PP size speaks of the pipeline."""
        names = {word.partition("=")[0] for word in self.words if word.startswith("--")}
        names.discard("--pipeline-model-parallel-size")
        has_flag = any("pipeline" in name or "defer-embedding" in name for name in names)
        patterns = self.flags.hybrid_layer_pattern, self.flags.hybrid_override_pattern
        return has_flag or any("|" in each for each in patterns if each)

    def parallel_on(self, ranks: int) -> Parallel:
        """Returns the layout that the flags give on so many ranks."""
        flags = self.flags
        tp, pp = flags.tensor_model_parallel_size, flags.pipeline_model_parallel_size or 1
        cp, etp = flags.context_parallel_size or 1, flags.expert_tensor_parallel_size or tp
        if ranks % (tp * pp * cp):
            raise ValueError(
                f"TP {tp} x PP {pp} x CP {cp} does not divide the job's {ranks} ranks."
            )
        return Parallel(tp, pp, ranks // (tp * pp * cp), cp, flags.expert_model_parallel_size, etp)

    def saves(self) -> list[Tracker]:
        """Returns the trackers of the job's folders for checkpoints."""
        save = Path(self.flags.save)
        folders = save, self.flags.non_persistent_global_ckpt_dir or save / "non_persistent"
        files = filter(Path.is_file, (Path(folder, TRACKER) for folder in folders))
        return [Tracker(each.read_text().strip(), each.stat().st_mtime_ns) for each in files]

    def goes_on_after(self, iteration: int | None) -> bool:
        """Whether a save is a regular one. Megatron also saves when it is about to exit."""
        flags = self.flags
        if not iteration or iteration == flags.train_iters:
            return False
        if flags.exit_interval and iteration % flags.exit_interval == 0:
            return False
        intervals = flags.save_interval, flags.non_persistent_save_interval
        return any(iteration % each == 0 for each in intervals if each)

    def resuming(self) -> list[str]:
        """Returns the words with which the job continues from its own last checkpoint."""
        words, is_value = [], False
        for word in self.words:
            name, has_value, _ = word.partition("=")
            if not (is_value or name in _NOT_ON_RESUMING or name in _NOT_ON_RESUMING_WITH_VALUE):
                words.append(word)
            is_value = name in _NOT_ON_RESUMING_WITH_VALUE and not has_value
        return [*words, f"--load={self.flags.save}"]


def in_layout(
    words: Sequence[str], parallel: Parallel, has_experts: bool, fixed: dict[str, int | None]
) -> list[str]:
    """Returns `words` with other parallel sizes and the `fixed` flags. The later of two counts."""
    words = [word for word in words if word != "--tp-comm-overlap" or parallel.tp > 1]
    words += ["--sequence-parallel"] * (has_experts and parallel.tp > 1)  # Megatron demands it.
    values = parallel.flags(has_experts) | fixed
    return words + [f"{flag}={value}" for flag, value in values.items() if value]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(allow_abbrev=False, add_help=False, exit_on_error=False)
    for name in ("tensor-model", "expert-model"):
        parser.add_argument(f"--{name}-parallel-size", type=int, default=1)
    for flag in ("--expert-tensor-parallel-size", "--train-iters", "--exit-interval"):
        parser.add_argument(flag, type=int)
    parser.add_argument("--exit-duration-in-mins", type=int)
    parser.add_argument("--non-persistent-save-interval", type=int)
    parser.add_argument("--save-interval", "--persistent-save-interval", type=int)
    parser.add_argument("--attention-dropout", type=float)
    parser.add_argument("--moe-router-load-balancing-type", nargs="+", default=[])
    parser.add_argument("--ckpt-format", default="torch_dist")
    parser.add_argument("--dataloader-type", default="single")
    for flag in ("--save", "--non-persistent-ckpt-type", "--non-persistent-global-ckpt-dir"):
        parser.add_argument(flag)
    inputs.add_flags(parser)
    return parser
