"""Text from PDF, Word, PowerPoint and HTML files, and cells from Excel workbooks.

`extractions.py` stores what `child.py` gets from the libraries in `readers/`.
"""
