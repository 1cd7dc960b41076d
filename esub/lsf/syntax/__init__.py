"""Parsers and writers of LSF's own notations: bsub's options, the esub's files and resource requirements."""
