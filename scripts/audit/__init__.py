"""What `scripts/gpu-audit` runs."""
