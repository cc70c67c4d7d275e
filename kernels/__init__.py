"""Devices, and the code that runs on them."""
