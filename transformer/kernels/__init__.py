"""The fast paths. Each gives what the plain formula does, and a test says so."""
