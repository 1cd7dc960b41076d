"""Coverage-guided fuzzing of jobfit's own parsers."""
