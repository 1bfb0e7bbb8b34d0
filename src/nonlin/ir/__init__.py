"""Expression graphs: tracing, differentiation, lowering and interpretation."""
