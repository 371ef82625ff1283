"""The user's model or `nll`, traced if it can be, and otherwise differenced as a black box."""
