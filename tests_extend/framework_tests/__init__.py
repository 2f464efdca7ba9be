"""The real frameworks, unedited. `ci/run_cell frameworks` installs them and runs these."""
