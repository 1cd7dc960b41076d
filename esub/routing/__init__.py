"""Takes a job to its place: the rules that `set` apply first, once, and the others then match it where it goes."""
