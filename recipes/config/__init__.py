"""Settings: their keys, overrides, composition, checks, and what a stored run hands on."""
