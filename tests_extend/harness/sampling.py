"""Runs only a sample of the cases that have just passed on another version of Megatron."""

import json
from collections import Counter

import pytest

#: One case in this many is run again, and so at least one of each test.
STRIDE = 3


class Sampling:
    def __init__(self, file):
        outcomes = json.loads(file.read_text())["tests"]
        self.passed = {test for test, outcome in outcomes.items() if outcome == "passed"}

    @pytest.hookimpl(trylast=True)  # after `-m` has left some out
    def pytest_collection_modifyitems(self, config, items):
        seen, kept, left_out = Counter(), [], []
        for item in items:
            test, is_repeat = item.nodeid.partition("[")[0], item.nodeid in self.passed
            (left_out if is_repeat and seen[test] % STRIDE else kept).append(item)
            seen[test] += is_repeat
        config.hook.pytest_deselected(items=left_out)
        items[:] = kept
