"""`jobfit top`: the running jobs and their nodes now."""
