"""Settings: the argument grammar, composition, checks, and what a stored run hands on."""
