"""A run as its module holds it: how it is planned, and what is live."""
