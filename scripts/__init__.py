"""From runs to results, and from results to tables, figures and the report."""
