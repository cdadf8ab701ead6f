"""Bring a batch's rows from a table to the device that needs them."""
