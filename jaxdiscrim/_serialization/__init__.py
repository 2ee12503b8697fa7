"""Loading objects serialized by earlier releases."""
