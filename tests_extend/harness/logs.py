"""What the plugin tells the user."""

import logging
from contextlib import contextmanager

from mindspeed_tp import environment
from mindspeed_tp_patches.stand_ins import absent


@contextmanager
def logged_lines():
    absent.report()  # what earlier tests have left
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    environment.logger.addHandler(handler)
    try:
        yield lines
    finally:
        environment.logger.removeHandler(handler)
