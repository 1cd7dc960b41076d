"""Turns runs into estimates: R_predict, the evidence for R_opt, and walltime plans. Nothing here touches a file."""
