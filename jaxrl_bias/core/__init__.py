"""What every layer stands on: settings, errors, randomness and control flow under vmap."""
