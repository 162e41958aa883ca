"""Find each row's subject, and remove the values that too few subjects hold."""
