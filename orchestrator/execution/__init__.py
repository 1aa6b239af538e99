"""Running steps in supervised processes, on this host or on a Ray or Slurm cluster."""
