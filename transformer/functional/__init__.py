"""The maths, as pure functions. Follow a token through network.py, block.py and attention.py."""
