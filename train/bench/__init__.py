"""`transformer bench`. Each contender runs in a process of its own, and they take turns."""
