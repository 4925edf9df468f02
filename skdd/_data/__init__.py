"""Conversion of the samples and labels that users pass to the arrays that a network takes."""
