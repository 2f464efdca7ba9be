"""The agent of `run --elastic`, on torchrun's real rendezvous, with ranks that train nothing."""

import json
import os
import re
import shutil
import signal

import pytest

from tests_extend.harness.elastic import Nodes, check_by_files, static_nodes
from tests_extend.harness.programs import CLI, ROOT, run

pytestmark = pytest.mark.long

RANK = ROOT / "tests_extend/harness/idle_rank.py"
MODEL = """--num-layers 4 --hidden-size 768 --num-attention-heads 12 --vocab-size 1000
    --seq-length 512 --micro-batch-size 1 --train-iters 100 --save-interval 10"""
ALONE = "--standalone", "--local-addr=127.0.0.1"


@pytest.fixture
def job(tmp_path):
    """Returns a function that starts a node. Its attributes are the folders that steer the job."""
    (tmp_path / "run").mkdir()

    def start(ranks, flags, node=ALONE, options=(), **variables):
        words = f"{MODEL} {flags} --save {start.run}".split()
        launch = "torchrun", f"--nproc-per-node={ranks}", *node, RANK
        return nodes.start(*check_by_files(start.broken), *options, *launch, *words, **variables)

    def save(iteration):
        (start.run / "latest_checkpointed_iteration.txt").write_text(str(iteration))

    start.run, start.broken, start.save = tmp_path / "run", tmp_path / "broken", save
    with Nodes(tmp_path) as nodes:
        yield start


def starts(node, count):
    """Waits until so many ranks have started in all. Returns what each has said."""
    node.wait_for("started {", count)
    return [json.loads(each) for each in re.findall(r"started (\{.*\})", node.output)][:count]


def test_a_failed_device_is_hidden_and_used_again_after_a_save(job):
    flags = "--tensor-model-parallel-size 4 --load elsewhere --finetune --no-load-optim"
    variables = {"CUDA_VISIBLE_DEVICES": "4,5,6,7", "MINDSPEED_TP_WEIGHTS": "4,3,2,1"}
    job.save(70)  # of an earlier run
    node = job(4, flags, **variables)
    starts(node, 4)
    assert "this job goes on as TP 3" in node.output
    assert "because of --hidden-dropout 0.1, --attention-dropout 0.1" in node.output

    (job.broken / "5").touch()
    (job.run / "fail 0").touch()
    for rank in starts(node, 7)[4:]:
        assert (rank["CUDA_VISIBLE_DEVICES"], rank["MINDSPEED_TP_WEIGHTS"]) == ("4,6,7", "4,2,1")
        assert flags in rank["words"], "It has not saved yet."
        assert "--tensor-model-parallel-size=3" in rank["words"]
        assert "--global-batch-size=1" in rank["words"]

    (job.broken / "5").unlink()
    job.save(10)
    for rank in starts(node, 11)[7:]:
        assert (rank["CUDA_VISIBLE_DEVICES"], rank["MINDSPEED_TP_WEIGHTS"]) == tuple(
            variables.values()
        )
        assert rank["words"].endswith(f"parallel-size 4 --save {job.run} --load={job.run}")
    (job.run / "finish").touch()
    assert "device 5 is back" in node.finish()


def test_a_device_that_is_broken_at_the_launch_is_not_used(job):
    job.broken.mkdir()
    (job.broken / "0").touch()
    (job.run / "finish").touch()
    node = job(3, "--tensor-model-parallel-size 3")
    assert {each["CUDA_VISIBLE_DEVICES"] for each in starts(node, 2)} == {"1,2"}
    assert "going on with 2 of 3 devices, as TP 2" in node.finish()


def test_a_fault_of_the_program_restarts_it_as_it_was_and_then_stops(job):
    (job.run / "always fail").touch()
    output = job(1, "", options=["--max-restarts", "2"]).finish(code=1)
    assert output.count("started {") == 3 and "restart 2 of 2" in output
    assert "has failed 3 times with no device lost" in output


def test_nodes_idle_leave_and_return(job):
    """Two replicas under the cyclic loader cannot use a third device."""
    flags = "--tensor-model-parallel-size 2 --global-batch-size 2 --dataloader-type cyclic"
    places, devices = static_nodes(2), ("0,1", "2,3")
    first, second = (job(2, flags, places[n], CUDA_VISIBLE_DEVICES=devices[n]) for n in (0, 1))
    starts(first, 2), starts(second, 2)

    # The node that hosts the rendezvous falls silent, and the other's ranks notice nothing.
    first.kill()
    assert [each["WORLD_SIZE"] for each in starts(second, 4)] == ["4", "4", "2", "2"]
    assert "this node now hosts the rendezvous" in second.output

    first = job(2, flags, places[0], CUDA_VISIBLE_DEVICES=devices[0])
    assert {each["WORLD_SIZE"] for each in starts(first, 2) + starts(second, 6)[4:]} == {"4"}

    for name in "23":
        (job.broken / name).touch()
    (job.run / "fail 0").touch()
    assert [each["WORLD_SIZE"] for each in starts(first, 4)[2:]] == ["2", "2"]
    (job.run / "finish").touch()
    first.finish()
    assert second.finish().count("started {") == 6


@pytest.mark.parametrize("silent", [0, 1], ids=["host", "other"])
def test_a_silent_node_is_dropped_and_rejoins_the_one_job(job, silent):
    nodes = [job(1, "--global-batch-size 2", place) for place in static_nodes(2)]
    for node in nodes:
        starts(node, 1)
    lost, left = nodes[silent], nodes[1 - silent]
    lost.send(signal.SIGSTOP)
    assert starts(left, 2)[1]["WORLD_SIZE"] == "1"
    assert "going on with 1 of 2 devices" in left.output

    lost.send(signal.SIGCONT)
    assert starts(left, 3)[2]["WORLD_SIZE"] == starts(lost, 2)[1]["WORLD_SIZE"] == "2"
    (job.run / "finish").touch()
    left.finish(), lost.finish()


def test_an_agent_that_fails_alone_is_waited_for_if_the_job_needs_it(job):
    """Under the cyclic loader the three replicas must stay, and the first node has two devices."""
    flags = "--tensor-model-parallel-size 2 --global-batch-size 3 --dataloader-type cyclic"
    places, check = static_nodes(2), shutil.copy(shutil.which("true"), job.run)
    first, second = job(2, flags, places[0]), job(4, flags, places[1], ["--check-device", check])
    starts(first, 2), starts(second, 4)
    os.unlink(check)
    (job.run / f"fail {starts(second, 1)[0]['RANK']}").touch()
    assert "FileNotFoundError" in second.finish(code=1)

    first.wait_for("s for another node. No layout")
    second = job(4, flags, places[1])
    assert {each["WORLD_SIZE"] for each in starts(first, 4) + starts(second, 4)} == {"6"}
    (job.run / "finish").touch()
    first.finish(), second.finish()


def test_a_damaged_tracker_stops_the_job_before_it_overwrites_its_checkpoints(job):
    node = job(1, "")
    starts(node, 1)
    job.save("")
    (job.run / "fail 0").touch()
    output = node.finish(code=2)
    assert "names no iteration" in output and output.count("started {") == 1


def test_a_job_that_could_not_go_on_is_refused_at_its_launch(job):
    output = job(
        4,
        "--tensor-model-parallel-size 4 --fp4-format e2m1 --seq-length 500 --ffn-hidden-size 1000",
    ).finish(2)
    assert re.search("On 3 devices this job would be refused. At TP 3: FP4.*--allow-idle", output)
    assert "started" not in output


def test_weights_for_another_tp_size_are_refused_at_the_launch(job):
    output = job(2, "--tensor-model-parallel-size 2", MINDSPEED_TP_WEIGHTS="3,2,1").finish(2)
    assert "has 3 weights" in output and "started" not in output


def test_options_without_elastic_and_a_missing_check_are_refused():
    assert "go with --elastic" in run(*CLI, "run", "--max-restarts", "0", "true", code=2)
    output = run(*CLI, "run", "--elastic", "--check-device", "no-such-check", "true", code=2)
    assert "names no program" in output


def test_the_demo_plays_the_loss_of_a_device():
    output = run(*CLI, "demo", "--elastic", "--tp", "2", "--steps", "4")
    assert "going on with 1 of 2 devices" in output and "OK: all 4 steps agree" in output
