"""Text, tokenised once into the cache."""
