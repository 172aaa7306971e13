"""From a user's transform to steps."""
