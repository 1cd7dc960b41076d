"""The commands' options and their values. These modules need no library."""
