"""The only code that knows about seeds, devices, memory, progress and disk."""
