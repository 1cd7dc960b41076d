"""What each run took of the cluster, in the terms that a report adds up."""
