"""What the services are built from: the socket loop, its messages, background work and fault counts."""
