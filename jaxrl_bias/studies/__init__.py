"""Studies of a rule with no agent around it. The engine runs them as it does any task."""
