"""Speed and memory, beside the alternatives. Run `make bench`."""
