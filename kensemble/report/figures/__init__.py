"""The figures of HTML pages. `catalog.create_figures` selects them by the type of the record."""
