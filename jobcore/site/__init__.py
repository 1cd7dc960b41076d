"""The facts about a cluster that site.yaml states. Every default serves one machine."""
