"""Each back end emits, compiles and launches a lowered `Program`. None knows an activation."""
