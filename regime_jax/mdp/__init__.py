"""Environments, policies and rollouts."""
