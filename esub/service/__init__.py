"""The submit service. Its loop only computes; whatever can block runs in a background thread."""
