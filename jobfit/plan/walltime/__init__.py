"""Walltime plans for people to look at. The mathematics is in `jobcache.learning.walltime`."""
