"""Copying, streaming, replaying and refusing, with their cookies and CORS headers."""
