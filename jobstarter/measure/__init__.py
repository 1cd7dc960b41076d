"""Measures a job: its processes, their counters, its demand and its hot set. Nothing here changes a job."""
