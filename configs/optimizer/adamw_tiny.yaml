# For `tiny`, trained from scratch for a few steps.
name: adamw
lr: 1.5e-2
