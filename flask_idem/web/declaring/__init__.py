"""Start-up: which routes are covered, and where each gate goes in."""
