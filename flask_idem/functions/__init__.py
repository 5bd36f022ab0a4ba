"""Steps, functions that run once, and what an operator does with keys."""
