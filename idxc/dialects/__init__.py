"""The idx dialect. `sizes` and `dtypes` import no xDSL, so the runtime shares them."""
