"""What a step costs in time and energy."""
