"""The submit side: read a request, apply the policy, write the changes."""
