"""Where a program's compile time goes, and why a function compiled again."""
