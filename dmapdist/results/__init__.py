"""The stored result: its variables, its writer, and publishing it whole."""
