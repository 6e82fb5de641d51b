"""A whole federation on one machine: data, attacks, processes and the report."""
