"""The places that episodes come from, besides a finite MDP."""
