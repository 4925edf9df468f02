"""The training loop: `trainer` advances a group of runs, which share batches and cached features."""
