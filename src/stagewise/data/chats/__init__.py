"""Turns files of conversations into tokens: rows.py reads, formats.py parses, tokens.py renders, and store.py keeps."""
