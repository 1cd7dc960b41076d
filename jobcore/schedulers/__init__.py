"""What the submit side and the node side both know of the schedulers."""
