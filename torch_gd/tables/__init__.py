"""Files and data frames as datasets: `readers` produce tables, `schema` types their columns, `encoding` builds X."""
