"""Results in words and tables, and as Markdown, JUnit XML and HTML."""
