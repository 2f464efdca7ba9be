"""The code of earlier releases, taken from this checkout's history."""

import subprocess
import tarfile

import pytest

from tests_extend.harness.programs import ROOT

COMMITS = {"0.1.0": "5d15fd6", "0.2.0": "db47ceb"}


def unpack(release, parent):
    """Returns a folder to put on the path."""
    archive, folder = parent / "release.tar", parent / "release"
    command = "git", "archive", "-o", archive, COMMITS[release], "mindspeed_tp", "patches"
    if subprocess.run(command, cwd=ROOT, check=False).returncode:
        pytest.skip(f"This checkout lacks the commit {COMMITS[release]}.")
    with tarfile.open(archive) as files:
        files.extractall(folder, filter="data")
    (folder / "patches").rename(folder / "mindspeed_tp_patches")
    return folder
