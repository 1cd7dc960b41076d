"""What kind of job a submission is: equal across a sweep, different across tools."""
