"""Presents results: on the terminal, and as HTML, Markdown, CSV and LaTeX."""
