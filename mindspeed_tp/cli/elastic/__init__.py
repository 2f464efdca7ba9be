"""`mindspeed-tp run --elastic`: restarts a job under torchrun on the devices that still work."""
