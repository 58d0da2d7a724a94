"""Source training: one resumable loop, and an objective for each kind of model."""
