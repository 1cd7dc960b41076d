"""The collector, and its SQLite store of every run and decision and of what is learned from them."""
