"""Checking and warming a server before the clock starts."""
