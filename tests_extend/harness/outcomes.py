"""Writes down what became of each test in one run, and how long it took, for `ci/check_cells`."""

import json
from collections import Counter

import pytest

from mindspeed_tp_patches.engine.registry import declared_patches
from tests_extend.harness.config_fields import set_on_uneven_shards


class Outcomes:
    def __init__(self, file):
        self.file, self.tests, self.fields = file, {}, set()
        self.seconds = Counter()

    @pytest.hookimpl(tryfirst=True)  # before `-m` leaves any out
    def pytest_collection_modifyitems(self, items):
        self.tests = {item.nodeid: "left out" for item in items}

    def pytest_runtest_logstart(self):
        set_on_uneven_shards.clear()

    def pytest_runtest_logreport(self, report):
        self.seconds[report.nodeid] += round(report.duration, 2)
        if report.skipped and report.keywords.keys() & {"checkout", "history", "hub", "mounts"}:
            self.tests[report.nodeid] = "impossible here"
        elif report.skipped and hasattr(report, "wasxfail"):
            self.tests[report.nodeid] = "passed"  # It failed, as it must.
        elif report.when == "call" or not report.passed:
            self.tests[report.nodeid] = report.outcome
        if report.when == "call" and report.passed:
            self.fields |= set_on_uneven_shards

    def pytest_sessionfinish(self):
        self.file.parent.mkdir(parents=True, exist_ok=True)
        record = {"tests": self.tests, "seconds": self.seconds, "fields": sorted(self.fields)}
        record["patches"] = [declared.paths for declared in declared_patches()]
        self.file.write_text(json.dumps(record))
