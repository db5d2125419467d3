"""What a library finds when it looks for ROCm, while an AMD GPU stands in."""
