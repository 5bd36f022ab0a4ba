"""What a request says: its key, its body and its fingerprint."""
