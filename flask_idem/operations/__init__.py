"""What an operator reads and does: records, settling, releasing, and the resumer."""
