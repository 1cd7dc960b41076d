"""Works out what a policy would have made of past jobs."""
