"""Reads and writes Hugging Face models. Importing the package itself does not import torch."""
