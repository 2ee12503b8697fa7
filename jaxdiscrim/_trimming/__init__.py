"""The concentration loop that every trimming procedure shares."""
