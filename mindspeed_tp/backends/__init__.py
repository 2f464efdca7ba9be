"""The device that this process trains on."""

from mindspeed_tp.backends.abilities import Backend, backend_of
from mindspeed_tp.backends.detection import current_backend, installation_facts

__all__ = ["Backend", "backend_of", "current_backend", "installation_facts"]
