"""From an experiment file to results: grid, plan, compiled program, waves, checkpoints."""
