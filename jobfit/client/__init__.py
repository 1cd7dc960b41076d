"""Takes a command line or a query to the submit service, as a hook would."""
