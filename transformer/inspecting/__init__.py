"""Looking inside a model: the logit lens, patching, and the token-by-token trace."""
