"""Each layer's forward and backward, on a whole minibatch with a row for each sample."""
