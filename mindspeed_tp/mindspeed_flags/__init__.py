"""Translates a command line for MindSpeed or MindSpeed-LLM into one for Megatron."""
