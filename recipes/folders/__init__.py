"""What gatefuse stores: run folders, model folders and checkpoints."""
