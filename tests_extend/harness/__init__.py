"""What the tests share: cases, models, ranks and oracles."""
