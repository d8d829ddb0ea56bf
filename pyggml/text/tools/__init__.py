"""Tools as callers describe them (start with definitions.py), and calls as models write them (calls.py).

schemas.py  finds the JSON schema in what a caller gives as one
typed.py    makes schemas of Python's types and functions, and values of those types from JSON
values.py   reads the values in a call, and gives them their schema's types
"""
