"""Learning the dynamics without rewards."""
