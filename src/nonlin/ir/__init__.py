"""Expression graphs: tracing, differentiation, lowering and replay."""
