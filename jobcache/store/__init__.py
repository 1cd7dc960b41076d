"""The collector's SQLite database, on its own disk: every run and decision, and what is learned from them."""
