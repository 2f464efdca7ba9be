"""The device that this process trains on."""

from mindspeed_tp.backends.detection import Backend, current_backend, installation_facts

__all__ = ["Backend", "current_backend", "installation_facts"]
