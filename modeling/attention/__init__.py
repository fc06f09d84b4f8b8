"""Relative attention: its score terms, masks and positions, and three cores that compute the same thing."""
