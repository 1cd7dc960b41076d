"""The commands' options and their values. Like `jobfit.parser`, these modules need no library."""
