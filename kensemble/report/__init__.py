"""Render result records as terminal tables, HTML pages and figures."""
