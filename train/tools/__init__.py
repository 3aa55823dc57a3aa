"""What the other commands do: planning, evaluating and comparing."""
