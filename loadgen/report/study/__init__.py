"""Views of a study and of a comparison."""
