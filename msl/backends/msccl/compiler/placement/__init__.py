"""The place stage: gives each step a threadblock and a channel, which decides what is fused."""
