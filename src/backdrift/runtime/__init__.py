"""Devices, precision, distribution, random streams, logging and errors."""
