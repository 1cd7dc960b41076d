"""What a policy would have made of past jobs."""
