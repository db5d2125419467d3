"""Explains a failed check: which store left the wrong value, what made a NaN, and whether the compiler is at fault.

A run only records its launches. The work of explaining is done after a failure, by running them again.
"""
