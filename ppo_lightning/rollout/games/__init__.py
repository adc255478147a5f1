"""Playing games: for training, against a pool of earlier policies, and for a score."""
