"""One app's settings, stores and plans, and what views and functions share at the gate. It knows no HTTP."""
