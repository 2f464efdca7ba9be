"""`demo --elastic`: kills a rank of a real job under `run --elastic`, and follows its losses."""

from __future__ import annotations

import re
import shlex
import sys
import tempfile
from subprocess import PIPE, STDOUT, Popen

from mindspeed_tp.cli.demo.job import Job
from mindspeed_tp.cli.demo.training import BATCH

_STEP = re.compile(r"  step (\d+) on .* loss (\S+)")


def play(job: Job, ranks: int) -> list[float]:
    """Prints the job's story as it unfolds. Returns the loss of each step."""
    interval, losses, output = max(job.steps // 3, 1), {}, []
    with tempfile.TemporaryDirectory() as folder:
        check = shlex.join(["sh", "-c", 'test ! -e "$0/broken-$1"', folder])
        launch = f"torchrun --standalone --local-addr=127.0.0.1 --nproc-per-node={ranks}"
        command = [
            sys.executable,
            "-m",
            "mindspeed_tp",
            "run",
            "--elastic",
            "--check-device",
            check,
        ]
        command += [*launch.split(), "-m", "mindspeed_tp.cli.demo.pretrain", *_flags(job).split()]
        command += [f"--tensor-model-parallel-size={ranks}", f"--save={folder}"]
        command += [f"--save-interval={interval}", f"--fail-at={min(interval + 2, job.steps)}"]
        with Popen(command, text=True, stdout=PIPE, stderr=STDOUT) as process:
            for line in process.stdout or ():
                output.append(line)
                if step := _STEP.match(line):
                    losses[int(step[1])] = float(step[2])
                    line = f"{line[: step.start(2)]}{float(step[2]):.6f}\n"
                if line.startswith(("  step ", "mindspeed-tp: ")):
                    print(line, end="", flush=True)
    if process.returncode:
        raise ChildProcessError(f"The job has failed:\n{''.join(output)}")
    return [losses[step] for step in sorted(losses)]


def _flags(job: Job) -> str:
    shape = job.shape
    return f"""--num-layers {job.layers} --hidden-size {shape.hidden}
        --num-attention-heads {shape.heads} --kv-channels {shape.head_size}
        --group-query-attention --num-query-groups {shape.groups}
        --ffn-hidden-size {shape.ffn} --swiglu --padded-vocab-size {shape.vocabulary}
        --seq-length {job.length} --micro-batch-size {BATCH} --global-batch-size {BATCH}
        --train-iters {job.steps} --sequence-parallel --transformer-impl local
        --hidden-dropout 0 --attention-dropout 0"""
