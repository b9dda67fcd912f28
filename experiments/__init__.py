"""One Hydra app for each experiment."""
