"""The real frameworks, unedited. The cells `frameworks-*` install them and run these."""
