"""Evaluates Triton's IR as the front end wrote it, before any pass. It is the route to compare machine code with.

Each value is a range that holds whatever a right compiler may compute, so rounding alone never makes a difference.
"""
