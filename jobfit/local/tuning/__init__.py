"""Finds R_opt while a job set runs, and measures a job's delays against its memory."""
