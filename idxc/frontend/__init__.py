"""From torch to the idx dialect: one importer of ATen graphs, and the tracer that feeds it."""
