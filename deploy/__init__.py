"""Commands that take a model out of the laboratory. Only commands import these."""
