"""The exceptions that mindspeed-tp raises."""


class UnsupportedError(ValueError):
    """A shape or an option that mindspeed-tp will not run with uneven shards."""


class DeviceError(RuntimeError):
    """The device that was asked for, or that the machine has, cannot be used."""


class PatchError(RuntimeError):
    """The installed Megatron or torch lacks something that a patch needs."""
