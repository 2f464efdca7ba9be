"""`mindspeed-tp demo`."""
