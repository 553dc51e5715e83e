"""What a training script finds under this name where AWS's toolkit is not installed."""
