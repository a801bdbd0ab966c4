"""The graded task suite: families, their tools, and conversations on them."""
