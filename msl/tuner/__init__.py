"""The best schedule for each size, as a bundle that can be deployed."""
