"""Running a job whose values are concrete: workers, progress and checkpoints."""
