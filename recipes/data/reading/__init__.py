"""From files and hub datasets to documents of text, with their labels."""
