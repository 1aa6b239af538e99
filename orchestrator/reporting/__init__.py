"""Presentation of a sweep's results: the terminal, Markdown, CSV, JUnit and the HTML report."""
