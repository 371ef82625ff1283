"""What follows from a fit: the delta method and the profile likelihood."""
