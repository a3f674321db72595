"""The parts of `recipe=ablate`. A variant is called an arm in its keys and files, and so here."""
