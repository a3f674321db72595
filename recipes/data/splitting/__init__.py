"""What is held out for validation, and how it is kept out of training."""
