"""Sparse Jacobians.

A function's JVP is cut in three (`cut.py`). The first part only copies elements of the tangent, the
last only scales and adds up, and the middle is local, as an element's residual is. The middle's
pattern (`pattern.py`) is coloured (`colouring.py`), and one function seeds it by those colours and
adds its results into the matrix (`values.py`). With nothing to cut off, that is plain colouring.
"""
