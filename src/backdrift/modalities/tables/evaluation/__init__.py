"""The fidelity, utility, privacy and rule checks of a table's report."""
