"""The admin's policy as data, and the files that it comes from."""
