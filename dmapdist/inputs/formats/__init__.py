"""One reader per kind of source. Each gives points, and the variables that lie beside them."""
