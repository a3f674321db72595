"""Tables, plots, pages and wandb."""
