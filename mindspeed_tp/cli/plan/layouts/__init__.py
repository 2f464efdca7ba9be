"""`plan --devices`: ranks the ways to lay a job out on given devices, by memory and time."""
