"""What the dialects share, since none may import another."""
