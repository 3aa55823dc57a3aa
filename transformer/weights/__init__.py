"""What a model's weights are, before any maths is done with them."""
