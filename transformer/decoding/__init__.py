"""Generation: the sampler, the compiled loop, and the text around it."""
