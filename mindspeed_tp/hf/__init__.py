"""Hugging Face configs and files. Importing this package itself imports neither torch nor them."""
