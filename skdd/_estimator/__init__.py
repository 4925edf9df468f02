"""TransferClassifier, and the construction of its runs."""
