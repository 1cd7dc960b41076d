"""The facts about a cluster: what site.yaml states, what its schedulers report, and where jobfit keeps its files."""
