"""The prompt cache on disk.

prompts.py    what a prompt's files are, which of them it can start from, and which it writes; start here
folder.py     the files: written in the background, checked when read, and kept under a limit
"""
