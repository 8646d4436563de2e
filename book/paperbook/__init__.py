"""Code that only the book needs: its tables, experiments, page helpers and reruns."""
