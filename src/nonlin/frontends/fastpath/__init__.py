"""The fast path: native code that takes a call from its arguments to a cached plan."""
