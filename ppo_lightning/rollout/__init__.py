"""Experience: how it is gathered, stored, shared between processes and scored."""
