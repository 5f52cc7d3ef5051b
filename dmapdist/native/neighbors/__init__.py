"""The search for nearest neighbours within one partition."""
