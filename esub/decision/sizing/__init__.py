"""One sizer each for memory, CPUs and walltime: from what is known of a job to what it should get."""
