"""The package's version, for the layers that may not import the package itself."""

__version__ = "0.3.0"
