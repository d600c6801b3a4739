"""Random torch programs, each run in eager torch and by idxc. `__main__.py` says how to run many.

A program is a Python script: a model, the line that compiles it, and a caller that trains it. Only
idxc's public names are used, so the programs can be tried on any release.
"""
