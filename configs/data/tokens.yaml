source: tokens
