"""What serves where Transformer Engine or Apex is absent."""
