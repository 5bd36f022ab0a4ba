"""Who is calling, and what a retry must match to get that caller's response."""
