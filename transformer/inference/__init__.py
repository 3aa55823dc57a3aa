"""Using a model: decoding, scoring and pooling, and the batches that they run in."""
