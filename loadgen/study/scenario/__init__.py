"""A study's YAML file, and the arms and commands that it stands for."""
