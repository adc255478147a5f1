"""Gymnasium's spaces, laid out as the flat arrays that the networks and the buffer use."""
