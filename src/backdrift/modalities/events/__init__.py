"""Event tables: for each entity, a history of rows at irregular times.

A history's length is drawn first. A table's diffusion model then draws one event after another,
given a summary of the earlier ones.
"""
