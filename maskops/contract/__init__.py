"""What a backend receives and returns, and every check of a call's arguments."""
