"""The Levenberg-Marquardt solver that every fit uses."""
