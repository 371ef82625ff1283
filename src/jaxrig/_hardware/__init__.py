"""What the machine has: cores, vendors and devices."""
