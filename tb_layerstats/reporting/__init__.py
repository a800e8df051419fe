"""Findings and figures in one piece: in a notebook, as a web page, or as sheets for print."""
