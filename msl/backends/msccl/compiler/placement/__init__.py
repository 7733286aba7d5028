"""Gives each step a threadblock and a channel, and with that decides what is fused."""
