"""Decides whether a Megatron config gets stock's layers or the unaligned ones. No patches here."""
