"""A nearest-neighbor classifier that may abstain, against attacks along random subspaces of feature space."""
