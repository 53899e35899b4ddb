"""`unnest`: each element of a sequence as a row.

It speaks of *episodes*, which are the child's rows, and of *steps*, which are their elements.
"""
