"""Lays out Gymnasium's spaces as the flat arrays that the networks and the buffer use."""
