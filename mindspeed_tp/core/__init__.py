"""MindSpeed's import paths. The layers live in `mindspeed_tp.layers`."""
