"""From a problem to its plan: the planner, and the tuning records."""
