"""What the submit side needs of any scheduler: hook messages, its queue, its commands and its limits."""
