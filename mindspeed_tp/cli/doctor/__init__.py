"""`mindspeed-tp doctor`."""
