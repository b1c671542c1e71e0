"""What hosts send: a scenario's flows and jobs, or a test's script."""
