"""From files and hub data sets to documents of text, with their labels."""
