"""The decision: a pure function of the request, the matching rules, the site and what is known."""
