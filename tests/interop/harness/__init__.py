"""Starts real engines and the real gateway, and calls them through the official SDK."""
