"""Reports what jobfit saved and what harm it did."""
