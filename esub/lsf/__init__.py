"""LSF: the esub protocol, bsub and the resource requirement grammar."""
