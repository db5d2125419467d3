"""Executes AMD's machine code on the CPU. It judges nothing: observers watch it, and `rooflab.checks` has those."""
