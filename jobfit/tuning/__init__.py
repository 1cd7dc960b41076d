"""Finding R_opt while a job set runs, and the delay of a job against its memory."""
