"""Readers of the kernel's interfaces: /proc, netlink and inotify. Nothing here knows what a job is."""
