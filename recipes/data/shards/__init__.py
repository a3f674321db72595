"""`data=tokens`: files of token ids that another program wrote."""
