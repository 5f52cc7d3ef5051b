"""What a fitted operator is for: functions that work on a stored result."""
