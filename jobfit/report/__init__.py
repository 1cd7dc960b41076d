"""What jobfit saved and cost, for an admin and their manager."""
