"""What the three GPU backends share."""
