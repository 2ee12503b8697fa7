"""The procedures that ship with the library."""
