"""Studies with no agent loop: pure functions of a problem, a rule and one seed's key."""
