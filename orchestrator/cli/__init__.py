"""The command line: Hydra composes the trials, and the sweep package runs them."""
