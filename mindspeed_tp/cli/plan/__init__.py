"""`mindspeed-tp plan`."""
