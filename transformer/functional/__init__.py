"""The maths, as pure functions. Follow a token through network.py, blocks.py and attention.py."""
